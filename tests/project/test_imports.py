"""Imports point one way, and heavy libraries load only on the path that needs them."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

from tests.support.paths import ROOT

# Any other single module beside errors.py is on level 0. Those may import each other; packages of one level may not.
LEVELS = {
    **dict.fromkeys(["cache", "text", "ops"], 1),
    **dict.fromkeys(["kernels", "loader", "model", "memory"], 2),
    "worker": 3,
    "engine": 4,
    **dict.fromkeys(["server", "lab"], 5),
    **dict.fromkeys(["cli", "__init__", "__main__"], 6),
}
USES_TORCH = {"torch", "triton", "ops", "kernels", "loader", "model", "worker"}
FREE_OF_TORCH = {"cache", "text", "memory", "engine"}
# The packages that may import each of these at the top of a file.
OPTIONAL = {
    "triton": {"kernels"},
    "aiohttp": {"server"},
    **dict.fromkeys(["transformers", "tokenizers", "dotenv", "mcp", "gguf", "ipywidgets"], frozenset()),
}


def imports(node, package, eager=True):
    """Each (dotted name, eager). An import inside a function or under TYPE_CHECKING is not eager."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, eager) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = [*package[: len(package) + 1 - node.level]] if node.level else []
        yield from ((".".join(filter(None, [*base, node.module, alias.name])), eager) for alias in node.names)
    typing_only = node.body if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING") else []
    for child in ast.iter_child_nodes(node):
        deferred = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) or child in typing_only
        yield from imports(child, package, eager and not deferred)


def violations(path, source):
    owner = Path(path.parts[1]).stem
    if len(path.parts) > 2 and owner not in LEVELS:
        yield f"{path}: give the package {owner} a level"
    level = LEVELS.get(owner, 0)
    for name, eager in imports(ast.parse(source), path.parts[:-1]):
        library, *inside = name.split(".")
        target = library
        if library == "qwlab":
            # A name that is no module, as in `from qwlab import Config`, comes from the package's __init__.
            is_module = inside and (inside[0] in LEVELS or (ROOT / "qwlab" / f"{inside[0]}.py").exists())
            target = inside[0] if is_module else "__init__"
            allowed = target == owner or LEVELS.get(target, 0) < level or LEVELS.get(target, 0) == level in (0, 6)
            # The one import that points right is engine.serve()'s, which runs only when it is called.
            if not allowed and (path.as_posix(), target, eager) != ("qwlab/engine/engine.py", "server", False):
                yield f"{path}: {name} is not below {owner}"
        elif eager and owner not in OPTIONAL.get(library, {owner}):
            yield f"{path}: import {library} inside the function that needs it"
        if target in USES_TORCH and (level == 0 or owner in FREE_OF_TORCH):
            deferrable = owner == "engine" and target in ("worker", "loader", "ops")
            if eager or not deferrable:
                yield f"{path}: {name} would bring torch into {owner}"


def test_imports_point_one_way():
    files = sorted((ROOT / "qwlab").rglob("*.py"))
    assert files
    assert [line for file in files for line in violations(file.relative_to(ROOT), file.read_text("utf-8"))] == []


def test_no_modules_import_each_other_in_a_circle():
    paths = [file.relative_to(ROOT) for file in (ROOT / "qwlab").rglob("*.py") if file.name != "__init__.py"]
    modules = {".".join(path.with_suffix("").parts): path for path in paths}
    graph = {}
    for module, path in modules.items():
        names = [name for name, _ in imports(ast.parse((ROOT / path).read_text("utf-8")), path.parts[:-1])]
        graph[module] = {each for name in names for each in (name, name.rpartition(".")[0]) if each in modules}
    graph["qwlab.engine.engine"].remove("qwlab.server.server")  # for engine.serve()
    TopologicalSorter(graph).prepare()


@pytest.mark.parametrize(
    ("path", "source", "allowed"),
    [
        ("qwlab/model/a.py", "from qwlab.ops.linear import linear", True),
        ("qwlab/model/a.py", "def f():\n from qwlab import kernels", False),
        ("qwlab/model/a.py", "from ..worker import seats", False),
        ("qwlab/model/a.py", "from qwlab import Config", False),
        ("qwlab/engine/a.py", "from qwlab.worker.worker import Worker", False),
        ("qwlab/engine/a.py", "def f():\n from qwlab.worker.worker import Worker", True),
        ("qwlab/engine/a.py", "if TYPE_CHECKING:\n import qwlab.loader.hub", True),
        ("qwlab/spec.py", "def f():\n import torch", False),
        ("qwlab/spec.py", "from qwlab.errors import QwlabError", True),
        ("qwlab/text/a.py", "import transformers", False),
        ("qwlab/worker/a.py", "import triton", False),
        ("qwlab/new/a.py", "", False),
    ],
)
def test_the_rules_tell_good_imports_from_bad(path, source, allowed):
    assert (list(violations(Path(path), source)) == []) == allowed


def test_importing_the_package_loads_no_heavy_library():
    program = "import sys, qwlab, qwlab.config, qwlab.text.chat, qwlab.text.parse; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split())
    assert loaded & {"torch", "triton", "transformers", "tokenizers", "dotenv", "pandas", "matplotlib"} == set()


def foreign_names(source):
    """Every name that is imported, or reached through anything but `self`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr", "hasattr"):
            yield str(getattr(node.args[1], "value", ""))


def test_the_lab_the_server_and_the_commands_touch_no_private_name_of_the_engine():
    def sources(*packages):
        return [(file, file.read_text("utf-8")) for name in packages for file in (ROOT / "qwlab" / name).rglob("*.py")]

    inner = [name for name, level in LEVELS.items() if level < 5]
    private = {name for _, source in sources(*inner) for name in re.findall(r"(?:self\.|def |^)(_[a-z]\w*)", source)}
    assert private & set(foreign_names("engine.runtime.loop._flight")) == {"_flight"}
    private -= {"_replace", "_asdict", "_fields"}  # every named tuple's
    users = sources("lab", "server", "cli")
    assert [(file.name, name) for file, source in users for name in foreign_names(source) if name in private] == []
