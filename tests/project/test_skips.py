"""In CI a test may skip only for a listed reason."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

TESTS = """
import pytest

def test_listed(): pytest.skip("needs a CUDA GPU")
def test_in_the_body(): pytest.skip("no time")
@pytest.mark.skipif(True, reason="no time")
def test_by_a_mark(): pass
@pytest.mark.parametrize("case", [])
def test_no_cases(case): pass
@pytest.mark.xfail(reason="known")
def test_expected_to_fail(): assert False
"""


@pytest.mark.parametrize(
    ("ci", "failed", "summary"),
    [
        ("", set(), "5 skipped, 1 xfailed"),
        ("1", {"test_in_the_body", "test_by_a_mark", "test_no_cases", "test_import"}, "1 skipped, 1 xfailed"),
    ],
)
def test_an_unlisted_skip_fails_in_ci_only(tmp_path, ci, failed, summary):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_import.py").write_text("import pytest\npytest.importorskip('absent_package')")
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "--continue-on-collection-errors"]
    environment = os.environ | {"CI": ci, "PYTHONPATH": str(ROOT)}
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert set(re.findall(r"(?m)^(?:FAILED|ERROR) (?:\S+::)?(\w+)", run.stdout)) == failed, run.stdout
    assert summary in run.stdout and run.returncode == (1 if ci else 0)
