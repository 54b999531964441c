"""The notebooks run from top to bottom, and the figures show what the engine recorded."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from qwlab import Config, EngineError, InferenceEngine
from qwlab.lab import plots
from qwlab.lab.synthetic import MARKER
from qwlab.lab.tiny import make_tiny
from qwlab.settings import SETTINGS

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = make_tiny(tmp_path_factory.mktemp("models") / "a$$b")
    (folder / MARKER).write_text("{}")
    return folder


@pytest.fixture
def engine(tiny):
    with InferenceEngine(Config(env_file=False, model_path=tiny, device="cpu", num_gpu_blocks=8)) as engine:
        yield engine
    plt.close("all")


def figures(notebook):
    return sum("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", []))


@each_notebook
def test_a_notebook_runs_from_top_to_bottom(path, tiny, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for name in [setting.name.upper() for setting in SETTINGS] + ["MPLBACKEND"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MODEL_PATH", str(tiny))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(path, 4)
    saved = figures(notebook)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert figures(notebook) == saved > 0


@each_notebook
def test_a_notebook_is_saved_whole_and_small_with_no_local_paths(path):
    notebook = pytest.importorskip("nbformat").read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 400_000 and "widgets" not in notebook.metadata
    for output in (output for cell in cells for output in cell.outputs):
        assert output.output_type != "error"
        assert not re.search(r"(?<![\w<])/\w+/", output.get("text") or output.data["text/plain"])


@pytest.mark.parametrize("name", plots.__all__)
def test_a_figure_names_its_model_and_machine(engine, name):
    engine.complete("hello", max_new_tokens=3, ignore_eos=True)
    figure, ax = plt.subplots()
    assert getattr(plots, name)(engine, ax) is ax
    figure.canvas.draw()
    assert ax.texts[0].get_text().startswith("a$$b (random weights), float32, torch ops\nCPU (")


def test_the_figures_show_what_was_recorded(engine):
    engine.batch(["a" * 20, "b" * 20, "c" * 20], max_new_tokens=4, ignore_eos=True, progress=False)
    times = [step.step_ms for step in engine.trace.steps]
    assert [list(line.get_ydata()) for line in plots.plot_latency(engine).lines] == [times[:1], times[1:]]
    assert plots.plot_batching(engine).lines[0].get_xydata().tolist() == [
        [3, pytest.approx(3000 / sorted(times[1:])[1])]
    ]
    drawn = sum(bar.get_width() for bar in plots.plot_memory(engine).patches)
    assert drawn * 2**20 == pytest.approx(engine.memory().total_bytes)
    pool = plots.plot_pool(engine)
    assert pool.patches[0].get_data().values.tolist() == [6] * 4
    assert [line.get_ydata()[0] for line in pool.lines] == [8 * 0.95, 8 * 0.85]


def test_an_empty_trace_says_what_to_do(engine):
    with pytest.raises(EngineError, match="Generate something first"):
        plots.plot_latency(engine)
