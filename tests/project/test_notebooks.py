"""The notebooks run from top to bottom, and their saved copies read well with no kernel."""

import re
from pathlib import Path

import pytest
import torch

from qwlab.lab.tiny import make_tiny
from qwlab.settings import SETTINGS
from tests.support import interpreter
from tests.support.paths import ROOT

FOLDER = ROOT / "notebooks"
each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@pytest.mark.jupyter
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
