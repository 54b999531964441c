import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("variable", "disable", "shown"), [(None, False, True), (None, True, False), ("1", False, False)]
)
def test_the_environment_or_the_caller_turns_a_bar_off(variable, disable, shown):
    """In a new process, since tqdm reads the variable when it is imported."""
    environment = {name: value for name, value in (os.environ | {"TQDM_DISABLE": variable}).items() if value}
    code = f"from qwlab.progress import Bar; Bar(desc='Reading', total=1, disable={disable}).close()"
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert ("Reading" in done.stderr) == shown
