"""Progress bars, which TQDM_DISABLE=1 turns off."""

import sys
from typing import Any, TextIO

from tqdm import tqdm


def progress_stream() -> TextIO:
    """Standard error, except in a notebook, which shows that in red."""
    return sys.stdout if type(sys.stderr).__module__.startswith("ipykernel") else sys.stderr


class Bar(tqdm):
    monitor_interval = 0  # tqdm's watchdog thread would outlive the engine

    def __init__(self, *args: Any, disable: bool = False, **options: Any) -> None:
        if disable:  # passing False would overrule the variable
            options["disable"] = True
        super().__init__(*args, **{"file": progress_stream()} | options)
