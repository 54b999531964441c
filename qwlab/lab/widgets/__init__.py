"""Live views for JupyterLab. Each wraps calls that also work alone, and leaves a static copy when it is closed."""

from qwlab.lab.widgets.base import close_all
from qwlab.lab.widgets.chat import Chat
from qwlab.lab.widgets.inspector import Inspector
from qwlab.lab.widgets.memory import MemoryView
from qwlab.lab.widgets.planner import Planner
from qwlab.lab.widgets.profiler import Profiler

__all__ = ["Chat", "Inspector", "MemoryView", "Planner", "Profiler", "close_all"]
