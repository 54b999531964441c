import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.support.paths import ROOT


def test_the_wheel_holds_every_file_of_the_package_and_no_other(tmp_path):
    """From a copy, since a build leaves files behind and takes in those of the last one."""
    package = shutil.copytree(ROOT / "qwlab", tmp_path / "qwlab", ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    files = {path.relative_to(tmp_path).as_posix() for path in package.rglob("*") if path.is_file()}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True)
    with zipfile.ZipFile(*tmp_path.glob("dist/*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
    assert {".js", ".css", ".txt"} <= {Path(name).suffix for name in files}
