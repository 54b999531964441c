"""The notebooks run from top to bottom, and their saved copies read well with no kernel."""

import re
from pathlib import Path

import pytest
import torch

from qwlab.lab.tiny import make_tiny
from qwlab.settings import SETTINGS
from tests import interpreter

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
# Run after a notebook's first cell, which has its settings. `make notebooks` runs them at their full size.
LESS_WORK = {
    "00_first_steps": "BATCH_SIZES = BATCH_SIZES[:3]",
    "04_generation_and_prefix_reuse": "BATCH_SIZES, DOCUMENT_TOKENS = BATCH_SIZES[:2], 300",
    "05_probes_and_steering": "STRENGTHS, CODE, SUMS = [0, 2], CODE[:700], SUMS[:300]",
    "06_speculation": "PROMPTS, NEW_TOKENS = PROMPTS[:2], 16",
    "07_kernels": "from qwlab.lab import check, layer_check\n"
    "check.REPLY_TOKENS, layer_check.DECODE_STEPS, layer_check.BATCH_STEPS = 2, 2, 1",
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    return make_tiny(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096, **layers)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_a_notebook_runs_from_top_to_bottom(path, tiny, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for name in [setting.name.upper() for setting in SETTINGS] + ["MPLBACKEND", "TRITON_INTERPRET"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MODEL_PATH", str(tiny))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    # The same layout as a clone's, less any .env that this one has.
    (tmp_path / "data").symlink_to(FOLDER.parent / "data")
    (tmp_path / "notebooks").mkdir()
    notebook = nbformat.read(path, 4)
    saved = figures(notebook)
    notebook.cells.insert(2, nbformat.v4.new_code_cell(LESS_WORK.get(path.stem, "")))
    if path.stem == "07_kernels" and not torch.cuda.is_available():  # after its settings, which turn the interpreter on
        source = Path(interpreter.__file__).read_text() + "hasten_interpreter()"
        notebook.cells.insert(2, nbformat.v4.new_code_cell(source))
    nbclient.execute(notebook, cwd=tmp_path / "notebooks", timeout=600)
    assert figures(notebook) == saved > 0


@each_notebook
def test_a_notebook_is_saved_whole_and_small_with_no_local_paths_or_live_widgets(path):
    notebook = pytest.importorskip("nbformat").read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 500_000 and "widgets" not in notebook.metadata
    for output in outputs(notebook):
        assert output.output_type != "error" and not any("widget" in kind for kind in output.get("data", {}))
        assert not re.search(r"(?<![\w<])/\w+/", output.get("text") or output.data["text/plain"])
