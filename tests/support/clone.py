"""What a user of the notebooks starts from."""

import re
import shutil

from qwlab.settings import SETTINGS
from tests.support.paths import ROOT


def copy_clone(folder, model, monkeypatch):
    """A fresh clone's notebooks and docs, and a copy of `.env.example` in which only the model is changed."""
    for setting in SETTINGS:
        monkeypatch.delenv(setting.name.upper(), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for name in ("notebooks", "docs"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns(".*", "*.json"))
    shutil.copy(ROOT / "Makefile", folder)
    (folder / "data").symlink_to(ROOT / "data")
    example = (ROOT / ".env.example").read_text()
    (folder / ".env").write_text(re.sub(r"(?m)^MODEL_PATH=.*", lambda _: f"MODEL_PATH='{model}'", example))
