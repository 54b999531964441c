"""Reading a line, with editing and a history that outlives the process."""

import os
from collections.abc import Callable
from pathlib import Path

from qwlab.cli.terminal import note


def line_reader() -> Callable[[str], str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.history import FileHistory

    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "qwlab" / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_RDWR, 0o600))
    except OSError as error:
        note(f"Cannot write {path} ({error.strerror}), so the prompt history will not be saved.")
        return PromptSession[str]().prompt
    return PromptSession[str](history=FileHistory(path)).prompt
