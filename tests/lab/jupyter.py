"""A private JupyterLab on loopback, and a notebook in it driven through Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
WAIT_S = 120
expect.set_options(timeout=WAIT_S * 1000)

_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # or cells out of view are not in the page
}
_KERNEL = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"


@contextmanager
def jupyterlab(folder: Path):
    """Yields a function from a notebook's name to its address."""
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
    flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.expose_app_in_browser=True"]
    with (folder / ".log").open("w") as log:
        command = [sys.executable, "-m", "jupyterlab", *flags, "--LabApp.extension_manager=readonly"]
        server = subprocess.Popen(
            command, cwd=folder, env=environment | {"JUPYTER_TOKEN": token}, stdout=log, stderr=log
        )
    try:
        deadline = time.monotonic() + WAIT_S
        while "is running at" not in (folder / ".log").read_text():
            assert server.poll() is None and time.monotonic() < deadline, (folder / ".log").read_text()
            time.sleep(0.1)
        port = json.loads((folder / ".runtime" / f"jpserver-{server.pid}.json").read_text())["port"]
        yield lambda name: f"http://127.0.0.1:{port}/lab/tree/{name}?token={token}"
    finally:
        server.terminate()
        server.wait()


class Notebook:
    def __init__(self, page):
        self.page, self.errors = page, []
        page.set_default_timeout(WAIT_S * 1000)
        page.on("pageerror", lambda error: self.errors.append(error))

    def wait_until_ready(self):
        self.page.wait_for_function(f"{_KERNEL}?.connectionStatus === 'connected' && {_KERNEL}.status === 'idle'")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def command(self, name, **arguments):
        self.page.evaluate("async ([n, a]) => { await jupyterapp.commands.execute(n, a) }", [name, arguments])

    def run(self, index):
        """Run a cell to its end, and return its output area."""
        self.page.evaluate("index => { jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:run-cell")
        output = self.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")
        assert "Traceback" not in output.text_content(), output.text_content()
        return output

    def set_theme(self, light):
        self.command("apputils:change-theme", theme="JupyterLab Light" if light else "JupyterLab Dark")
        self.page.wait_for_selector(f'body[data-jp-theme-light="{json.dumps(light)}"]', state="attached")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


@contextmanager
def open_notebook(folder: Path, cells: list[str], **page_options):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel)
    nbformat.write(notebook, folder / "test.ipynb")
    with jupyterlab(folder) as address, sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
        opened = Notebook(browser.new_page(**{"viewport": {"width": 1300, "height": 1600}} | page_options))
        opened.page.goto(address("test.ipynb"))
        opened.wait_until_ready()
        yield opened
