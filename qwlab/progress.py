"""Progress bars, on standard error. TQDM_DISABLE=1 turns them off."""

from typing import Any

from tqdm import tqdm


class Bar(tqdm):
    monitor_interval = 0  # tqdm's watchdog thread would outlive the engine

    def __init__(self, *args: Any, disable: bool = False, **options: Any) -> None:
        if disable:  # passing False would overrule the variable
            options["disable"] = True
        super().__init__(*args, **options)
