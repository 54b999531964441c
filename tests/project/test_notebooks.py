"""The notebooks run as a user runs them, and their saved copies read well with no kernel."""

import re
from pathlib import Path

import pytest
import torch

from qwlab.lab.tiny import make_tiny
from tests.support import interpreter
from tests.support.clone import copy_clone
from tests.support.paths import ROOT

FOLDER = ROOT / "notebooks"
# Cells with these calls are slow and keep no state, so they run only once.
SLOW = re.compile(r"(swap_each|run_check|compare_drafts|compare_experts|find_fact|sweep_steering|sweep_patching)\(")
each_notebook = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return make_tiny(tmp_path_factory.mktemp("tiny"), max_position_embeddings=4096)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def figures(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


def suggestions(notebook):
    """The code of "Things to try", in which every paragraph but the first introduces a block."""
    heading, _, *parts = notebook.cells[-1].source.split("\n\n", 2)
    blocks = re.findall(r"(?s)\n\n```python\n(.*?)\n```", parts[0])
    assert heading == "## Things to try" and len(re.sub(r"(?s)\n\n```.*?\n```", "", parts[0]).split("\n\n")) == len(
        blocks
    )
    return blocks


@pytest.mark.jupyter
@each_notebook
def test_a_notebook_runs_with_each_cell_twice_and_then_its_suggestions(path, tiny, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    for name in ("MPLBACKEND", "TRITON_INTERPRET", "TQDM_DISABLE"):
        monkeypatch.delenv(name, raising=False)
    copy_clone(tmp_path, tiny, monkeypatch)
    notebook = nbformat.read(path, 4)
    saved, originals, cells = figures(notebook), notebook.cells, []
    for cell in originals:
        cells.append(cell)
        if cell.cell_type == "code" and not SLOW.search(cell.source):
            cells.append(nbformat.v4.new_code_cell(cell.source))
    if path.stem == "07_kernels" and not torch.cuda.is_available():  # after its settings, which turn the interpreter on
        cells.insert(2, nbformat.v4.new_code_cell(Path(interpreter.__file__).read_text() + "hasten_interpreter()"))
    notebook.cells = cells + [nbformat.v4.new_code_cell(block) for block in suggestions(notebook)]
    nbclient.execute(notebook, cwd=tmp_path / "notebooks", timeout=600)
    assert [output.text for output in outputs(notebook) if output.get("name") == "stderr"] == []
    notebook.cells = originals
    assert figures(notebook) == saved > 0


@each_notebook
def test_a_notebooks_links_lead_to_files(path):
    notebook = pytest.importorskip("nbformat").read(path, 4)
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert [link for link in re.findall(r"\]\(([^)#]+)", text) if not (FOLDER / link).is_file()] == []
    assert suggestions(notebook)


@each_notebook
def test_a_notebook_is_saved_whole_and_small_with_no_local_paths_or_live_widgets(path):
    notebook = pytest.importorskip("nbformat").read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert path.stat().st_size < 500_000 and "widgets" not in notebook.metadata
    for output in outputs(notebook):
        assert output.output_type != "error" and not any("widget" in kind for kind in output.get("data", {}))
        assert not re.search(r"(?<![\w<])/\w+/", output.get("text") or output.data["text/plain"])
