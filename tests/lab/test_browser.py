"""The widgets in real JupyterLab, used as a person would."""

import json

import pytest

from tests.lab.conftest import HOSTILE, HOSTILE_ID

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
from tests.lab.jupyter import CHROMIUM, open_notebook  # noqa: E402

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH (on Debian: apt-get install chromium)")

LOAD, CHAT, MEMORY, PLANNER, PROFILER, STATE, CLOSE = range(7)
CELLS = [
    """import threading
from qwlab import Config, InferenceEngine
from qwlab.lab import widgets
config = Config(env_file=False, model_path={folder!r}, device="cpu", num_gpu_blocks=6000)
engine = InferenceEngine(config).initialize()""",
    "chat = widgets.Chat(engine, max_new_tokens=90_000, logit_bias={{{token}: 100}})\nchat",
    "widgets.MemoryView(engine)",
    "widgets.Planner(Config(env_file=False))",
    "widgets.Profiler(engine, [100, 600])",
    """print([reply.finish_reason for reply in chat.replies], chat.controls["seed"], "running", engine.status().running,
      "threads", sum(thread.name == "qwlab-widget" for thread in threading.enumerate()))""",
    "widgets.close_all()",
]


@pytest.mark.jupyter
def test_a_session_in_jupyterlab(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with open_notebook(tmp_path, [cell.format(folder=str(tiny), token=HOSTILE_ID) for cell in CELLS]) as notebook:
        notebook.run(LOAD)
        for cell in (CHAT, MEMORY, MEMORY):
            expect(notebook.run(cell).locator(".qwlab")).to_be_visible()
        for visit in (chatting, stopping_in_a_prompt, planning, profiling, saving):
            visit(notebook, notebook.page)
        assert not notebook.errors
    saved = json.loads((tmp_path / "test.ipynb").read_bytes())["cells"]
    assert [set(saved[cell]["outputs"][0]["data"]) for cell in range(CHAT, STATE)] == [{"text/plain", "text/html"}] * 4


def chatting(notebook, page):
    chat, plot = page.locator(".qwlab-chat"), page.locator(".qwlab-memory polyline.running")
    before = plot.get_attribute("points")
    chat.get_by_label("Seed").fill("7")
    chat.get_by_label("Message").fill(HOSTILE)
    chat.get_by_label("Message").press("Enter")
    expect(chat.locator(".status")).to_contain_text("tokens/s")
    expect(chat.locator(".token").nth(chat.locator(".token").count() + 3)).to_be_attached()
    page.wait_for_function("document.querySelector('.qwlab-chat .log').scrollTop > 400")  # it follows the reply
    expect(plot).not_to_have_attribute("points", before)
    expect(notebook.run(STATE)).to_have_text("[] 7 running 1 threads 2")  # the first memory view has ended

    chat.get_by_role("button", name="Stop").click()
    expect(chat.locator(".status")).to_contain_text("Stopped.")
    expect(notebook.run(STATE)).to_have_text("['abort'] 7 running 0 threads 1")
    assert chat.locator(".question").text_content() == HOSTILE
    assert chat.locator(".answer").text_content() == HOSTILE * chat.locator(".token").count()
    chat.locator(".token").last.hover()
    expect(chat.get_by_role("tooltip")).to_contain_text(HOSTILE)
    assert chat.locator(".log b, script, mjx-container").count() == 0 and page.evaluate("window.hacked") is None


def stopping_in_a_prompt(notebook, page):
    chat = page.locator(".qwlab-chat")
    status = chat.locator(".status").nth(1)
    chat.get_by_label("Message").fill(too_long := "long " * 20_000)
    chat.get_by_role("button", name="Send").click()
    expect(status).to_contain_text("do not fit")
    expect(chat.get_by_label("Message")).to_have_value(too_long)

    chat.get_by_label("Message").fill("long " * 16_000)
    chat.get_by_role("button", name="Send").click()
    expect(status).to_contain_text("Reading the prompt")
    chat.get_by_role("button", name="Stop").click()
    expect(status).to_contain_text("Stopped.")
    assert status.inner_text().startswith("0 tokens")


def planning(notebook, page):
    planner = notebook.run(PLANNER)
    expect(planner.locator(".verdict")).to_contain_text("Fits")
    planner.get_by_role("slider", name="Each has").fill("2")
    expect(planner.locator(".verdict")).to_contain_text("Does not fit")
    expect(planner).to_contain_text("MAX_GPU_MEMORY_GB=16")


def profiling(notebook, page):
    profiler = notebook.run(PROFILER)
    expect(profiler.get_by_label("250,000")).to_be_disabled()
    profiler.get_by_role("button", name="Run").click()
    expect(profiler).to_contain_text("attention: attend")


def saving(notebook, page):
    notebook.run(CLOSE)
    expect(page.locator(".qwlab")).to_have_count(0)
    expect(page.get_by_text("A closed widget.")).to_have_count(4)
    static = page.locator(".jp-Cell").nth(CHAT).locator(".jp-OutputArea")
    expect(static).to_contain_text(HOSTILE * 2)
    assert static.locator("script, mjx-container").count() == 0 and page.evaluate("window.hacked") is None
    notebook.command("docmanager:save")
    page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")
