"""A private JupyterLab on loopback, and a notebook in it driven through Chromium."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
WAIT_S = 120
expect.set_options(timeout=WAIT_S * 1000)

_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # or cells out of view are not in the page
}
_PANEL = "jupyterapp.shell.currentWidget"
_KERNEL = f"window.jupyterapp && {_PANEL}?.sessionContext?.session?.kernel"


@contextmanager
def jupyterlab(folder: Path):
    """Runs `make lab` in a clone, with this Python. Yields a function from a notebook's name to its address."""
    for name, settings in _SETTINGS.items():
        path = folder / ".settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    private = {
        "JUPYTERLAB_SETTINGS_DIR": ".settings",
        "JUPYTERLAB_WORKSPACES_DIR": ".workspaces",
        "JUPYTER_CONFIG_DIR": ".config",
        "JUPYTER_DATA_DIR": ".data",
        "JUPYTER_RUNTIME_DIR": ".runtime",
        "IPYTHONDIR": ".ipython",
    }
    token = secrets.token_hex()
    environment = os.environ | {name: str(folder / place) for name, place in private.items()}
    flags = ["--no-browser", "--ip=127.0.0.1", "--port=0", "--LabApp.expose_app_in_browser=True"]
    with (folder / ".log").open("w") as log:
        arguments = " ".join([*flags, "--LabApp.extension_manager=readonly"])
        command = ["make", "lab", "READY=", f"BIN={Path(sys.executable).parent}", f"ARGS={arguments}"]
        environment |= {"JUPYTER_TOKEN": token, "MAKEFLAGS": ""}
        server = subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        deadline = time.monotonic() + WAIT_S
        while "is running at" not in (folder / ".log").read_text():
            assert server.poll() is None and time.monotonic() < deadline, (folder / ".log").read_text()
            time.sleep(0.1)
        (info,) = (folder / ".runtime").glob("jpserver-*.json")
        port = json.loads(info.read_text())["port"]
        yield lambda name: f"http://127.0.0.1:{port}/lab/tree/notebooks/{name}?token={token}"
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait()


class Notebook:
    def __init__(self, page):
        self.page, self.errors = page, []
        page.set_default_timeout(WAIT_S * 1000)
        page.on("pageerror", lambda error: self.errors.append(error))

    def wait_until_ready(self):
        self.page.wait_for_function(f"({_KERNEL})?.connectionStatus === 'connected' && ({_KERNEL}).status === 'idle'")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name, **arguments):
        self.page.evaluate("async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments])

    def cell(self, start):
        """The index of the code cell that holds this text."""
        sources = self.page.evaluate(
            f"[...{_PANEL}.model.cells].map(c => c.type === 'code' ? c.sharedModel.source : '')"
        )
        return next(index for index, source in enumerate(sources) if start in source)

    def start(self, text):
        """Start the cell that holds this text, and return its output area."""
        index = self.cell(text)
        self.page.evaluate(f"index => {{ {_PANEL}.content.activeCellIndex = index }}", index)
        self.page.evaluate("() => { window.running = jupyterapp.commands.execute('notebook:run-cell') }")
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")

    def run(self, text):
        """The same, to the cell's end."""
        output = self.start(text)
        self.page.evaluate("async () => { await window.running }")
        assert "Traceback" not in output.text_content(), output.text_content()
        return output

    def add(self, *sources):
        cells = [{"cell_type": "code", "source": source, "metadata": {"trusted": True}} for source in sources]
        self.page.evaluate(f"cells => {{ for (const cell of cells) {_PANEL}.model.sharedModel.addCell(cell) }}", cells)

    def save(self):
        self.page.evaluate(f"async () => {{ await {_PANEL}.context.save() }}")

    def reload(self):
        self.save()
        self.page.reload()
        self.wait_until_ready()

    def set_theme(self, light):
        self.command("apputils:change-theme", theme="JupyterLab Light" if light else "JupyterLab Dark")
        self.page.wait_for_selector(f'body[data-jp-theme-light="{json.dumps(light)}"]', state="attached")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


@contextmanager
def open_notebook(folder: Path, name: str, **page_options):
    with jupyterlab(folder) as address, sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
        opened = Notebook(browser.new_page(**{"viewport": {"width": 1300, "height": 1600}} | page_options))
        opened.page.on("dialog", lambda dialog: dialog.accept())  # on leaving the page
        opened.page.goto(address(name))
        opened.wait_until_ready()
        yield opened
