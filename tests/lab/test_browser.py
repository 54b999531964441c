"""The widgets in real JupyterLab, started by `make lab` in a fresh clone, and used as a person would."""

import json
import re

import pytest

from tests.lab.conftest import HOSTILE, HOSTILE_ID
from tests.support.clone import copy_clone
from tests.support.pictures import picture, saved

expect = pytest.importorskip("playwright.sync_api", reason="needs playwright").expect
from tests.lab.jupyter import CHROMIUM, open_notebook  # noqa: E402

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH (on Debian: apt-get install chromium)")

NAME = "04_generation_and_prefix_reuse.ipynb"
SETTINGS, LOAD, CHAT, CLOSE = "DOCUMENT_TOKENS =", "InferenceEngine(config)", "chat = widgets.Chat", "close_all()"
MARKDOWN = f"**bold** `code` ![x](/files/x.png) [y](/files/y) {HOSTILE}\n\n```python\nprint('<i>')\n```\n"
ADDED = [
    "config = config.replace(max_sequence_length=90_000, expert_offload='on')",
    "widgets.MemoryView(engine)",
    "widgets.Inspector(engine, chat)",
    "widgets.Planner(Config(env_file=False))",
    "widgets.Profiler(engine, [100, 300])",
    f"endless = widgets.Chat(engine, max_new_tokens=80_000, logit_bias={{{HOSTILE_ID}: 100}})\nendless",
    f"chat.wait().branch(0, {MARKDOWN!r}).wait();",
    "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)",
    "print('state', len(chat.replies), [reply.finish_reason for reply in endless.replies], engine.status().running)",
    "late = widgets.Chat(engine)\nlate",
]
SEER = """import qwlab, qwlab.lab.widgets as widgets
seer = qwlab.InferenceEngine(qwlab.Config(env_file=False, model_path={!r}, max_image_tokens=64)).initialize()
display(talk := widgets.Chat(seer, max_new_tokens=4), widgets.Inspector(seer, talk))"""
HAND_OVER = """(box, [type, bytes]) => {
    const data = new DataTransfer(), Kind = type === "paste" ? ClipboardEvent : DragEvent;
    data.items.add(new File([new Uint8Array(bytes)], "a.png", { type: "image/png" }));
    box.dispatchEvent(new Kind(type, { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true }));
}"""


@pytest.mark.jupyter
def test_a_session_in_jupyterlab(tiny, seeing, tmp_path, monkeypatch):
    copy_clone(tmp_path, tiny, monkeypatch)
    with open_notebook(tmp_path, NAME, permissions=["clipboard-read", "clipboard-write"]) as notebook:
        notebook.add(*ADDED, SEER.format(str(seeing)))
        for cell in (SETTINGS, "90_000", LOAD, CHAT, "MemoryView", "MemoryView"):
            notebook.run(cell)
        for visit in VISITS:
            visit(notebook, notebook.page, tmp_path / "notebooks")
        assert not notebook.errors


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def say(chat, text, turns):
    chat.get_by_label("Message", exact=True).fill(text)
    chat.get_by_label("Message", exact=True).press("Enter")
    expect(button(chat, "Regenerate")).to_have_count(turns)


def saved_outputs(folder, text):
    cells = json.loads((folder / NAME).read_bytes())["cells"]
    return next(cell for cell in cells if cell["cell_type"] == "code" and text in "".join(cell["source"]))["outputs"]


def typing(notebook, page, folder):
    chat = page.locator(".qwlab-chat").first
    chat.get_by_label("Max tokens").fill("24")
    box = chat.get_by_label("Message")
    box.fill("one")
    box.press("Shift+Enter")
    box.press_sequentially("dd a")  # shortcuts of the notebook
    expect(box).to_have_value("one\ndd a")
    box.press("Enter")
    expect(button(chat, "Regenerate")).to_be_enabled()
    expect(box).to_have_value("")
    assert page.evaluate("jupyterapp.shell.currentWidget.context.model.dirty")
    box.press("Control+s")
    page.wait_for_function("!jupyterapp.shell.currentWidget.context.model.dirty")
    view, copy = saved_outputs(folder, CHAT)
    assert "widget-view" in str(view) and "dd a" in str(copy["data"]["text/html"])
    expect(page.locator(".qwlab-copy")).to_be_hidden()


def branching(notebook, page, folder):
    chat = page.locator(".qwlab-chat").first
    button(chat, "Tokens").click()
    first = chat.locator(".answer").text_content()
    token = chat.locator(".token").filter(has_text=re.compile(r"[!-~]")).nth(1)
    token.click()
    chat.locator(".tip .choice:not(.taken)").first.click()
    expect(chat.locator(".version")).to_have_text("2 of 2")
    assert chat.locator(".answer").text_content() != first
    token.click()
    chat.get_by_label("Your own text").fill("龘 mine")
    chat.get_by_label("Your own text").press("Enter")
    expect(chat.locator(".version")).to_have_text("3 of 3")
    expect(chat.locator(".answer")).to_contain_text("龘 mine")
    chat.locator(".token", has_text="龘").hover()
    expect(chat.get_by_role("tooltip")).to_contain_text("Token 3 of 3")
    button(chat, "Next branch").click()
    expect(chat.locator(".version")).to_have_text("1 of 3")
    assert chat.locator(".answer").text_content() == first

    button(chat, "Edit").click()
    chat.get_by_label("Edited message").fill("A question to keep")
    button(chat, "Ask").click()
    expect(chat.locator(".version")).to_have_text("4 of 4")
    button(chat, "Save").click()
    expect(chat.get_by_role("alert")).to_contain_text("Saved to")
    button(chat, "Clear").click()
    expect(chat.locator(".turn")).to_have_count(0)
    button(chat, "Load").click()
    expect(chat.locator(".version")).to_have_text("4 of 4")


def reading_markdown(notebook, page, folder):
    chat, requests = page.locator(".qwlab-chat").first, []
    page.on("request", lambda request: requests.append(request.url))
    notebook.run("**bold**")
    button(chat, "Text").click()
    expect(chat.locator(".markdown strong").first).to_have_text("bold")
    expect(chat.locator(".markdown")).to_contain_text(f"![x](/files/x.png) [y](/files/y) {HOSTILE.strip()}")
    button(chat.locator(".code"), "Copy").first.click()
    assert page.evaluate("navigator.clipboard.readText()") == "print('<i>')\n"
    assert chat.locator(".log :is(a, b, i, img, script, mjx-container)").count() == 0
    assert page.evaluate("window.hacked") is None and not [url for url in requests if "/files/" in url]


def inspecting(notebook, page, folder):
    inspector = notebook.run("Inspector")
    expect(inspector).to_contain_text("Where attention looked")
    inspector.locator(".lens tbody tr").last.locator("td").nth(5).click()
    expect(inspector.locator("h5").first).to_contain_text("Layer 0")
    expect(inspector).to_contain_text("state forgotten")
    inspector.get_by_label("Position").fill("20")
    inspector.get_by_label("Position").press("Enter")
    expect(inspector.locator("h5").first).to_contain_text("at 20")
    inspector.get_by_role("button", name="Switch expert").first.press("Enter")
    expect(inspector.locator(".said.edited mark")).to_be_attached()
    button(inspector, "Switch head 1 off").click()
    expect(inspector).to_contain_text("head 1 of layer 0")
    expect(inspector.locator(".said.edited mark")).to_be_attached()


def waiting_for_a_cell(notebook, page, folder):
    chat = page.locator(".qwlab-chat").first
    notebook.start("'go'")
    page.wait_for_function("jupyterapp.shell.currentWidget.sessionContext.session.kernel.status === 'busy'")
    say(chat, "Sent meanwhile", 1)
    expect(chat.get_by_role("alert")).to_contain_text("Waiting for the kernel")
    expect(chat.get_by_label("Message", exact=True)).to_have_value("Sent meanwhile")
    (folder / "go").touch()
    expect(button(chat, "Regenerate")).to_have_count(2)


def stopping(notebook, page, folder):
    chat, plot = notebook.run("endless ="), page.locator(".qwlab-memory polyline.running")
    before, box = plot.get_attribute("points"), chat.get_by_label("Message")
    say(chat, HOSTILE, 0)
    expect(chat.locator(".status")).to_contain_text("tokens/s")
    page.wait_for_function("[...document.querySelectorAll('.qwlab-chat .log')].at(-1).scrollTop > 200")  # it follows
    expect(plot).not_to_have_attribute("points", before)
    expect(notebook.run("'state'")).to_have_text("state 2 [] 1")
    button(chat, "Stop").click()
    expect(chat.locator(".status")).to_contain_text("Stopped.")
    assert chat.locator(".question").text_content() == HOSTILE
    assert chat.locator(".answer").text_content() == HOSTILE * chat.locator(".token").count()

    say(chat, too_long := "long " * 20_000, 1)
    expect(chat.get_by_role("alert")).to_contain_text("do not fit")
    expect(box).to_have_value(too_long)
    say(chat, long := "long " * 16_000, 1)
    expect(chat.locator(".status").nth(1)).to_contain_text("Reading the prompt")
    button(chat, "Stop").click()
    expect(box).to_have_value(long)
    expect(notebook.run("'state'")).to_have_text("state 2 ['abort'] 0")


def planning(notebook, page, folder):
    planner = notebook.run("Planner")
    expect(planner.locator(".verdict")).to_contain_text("Fits")
    planner.get_by_role("slider", name="Each has").fill("2")
    expect(planner.locator(".verdict")).to_contain_text("in host memory")
    planner.get_by_label("Offload experts").select_option("off")
    expect(planner.locator(".verdict")).to_contain_text("Does not fit")
    expect(planner).to_contain_text("MAX_GPU_MEMORY_GB=16")


def loading_again(notebook, page, folder):
    profiler = notebook.run("Profiler")
    expect(profiler.get_by_label("250,000")).to_be_disabled()
    button(profiler, "Run").click()
    expect(profiler).to_contain_text("attention: attend")

    notebook.run(LOAD)
    say(page.locator(".qwlab-chat").first, "On the new engine", 3)
    expect(page.locator(".qwlab-memory")).to_contain_text(re.compile(r"In host memory: .* hit rate \d+%.*Pool of"))
    profiler.get_by_label("Prompts").select_option("text")
    profiler.get_by_label("Text", exact=True).fill("word " * 60)
    button(profiler, "Run").click()  # without Use
    expect(profiler).to_contain_text("Using your text: 300 tokens")
    expect(profiler).to_contain_text("B ÷ A")
    with page.expect_download() as download:
        button(profiler, "Export trace").click()
    assert "Prefill of 300 tokens" in download.value.path().read_text()


def reloading_and_closing(notebook, page, folder):
    notebook.reload()
    chat = page.locator(".qwlab-chat").first
    expect(chat.locator(".question")).to_have_text(["A question to keep", "Sent meanwhile", "On the new engine"])
    expect(page.locator(".qwlab-inspector")).to_contain_text("head 1 of layer 0")
    say(chat, "After the reload", 4)
    notebook.save()  # with nothing closed
    assert "After the reload" in str(saved_outputs(folder, CHAT)) and "your text" in str(
        saved_outputs(folder, "Profiler")
    )
    notebook.run(CLOSE)
    expect(page.locator(".qwlab")).to_have_count(0)
    expect(page.get_by_text("A closed widget.")).to_have_count(6)
    assert page.locator(".jp-OutputArea :is(script, mjx-container)").count() == 0
    notebook.save()
    outputs = saved_outputs(folder, CHAT)
    assert "widget-view" not in str(outputs) and "On the new engine" in str(outputs)

    notebook.run(LOAD)  # as the closed widget's note says
    chat = notebook.run(CHAT)
    button(chat, "Bring it back").click()
    expect(chat.locator(".question")).to_have_count(4)


def restarting(notebook, page, folder):
    chat = notebook.run("late =")
    expect(chat.get_by_label("Message")).to_be_visible()
    page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.restartKernel() }")
    say(chat, "Not lost", 0)
    expect(chat.get_by_role("alert")).to_contain_text("The kernel has restarted")
    expect(chat.get_by_label("Message")).to_have_value("Not lost")
    notebook.reload()
    page.get_by_text("The conversation, as saved with this notebook").first.click()
    expect(page.locator(".qwlab-copy").first.get_by_text("After the reload")).to_be_visible()


def showing_pictures(notebook, page, folder):
    chat = notebook.run("seer =").locator(".qwlab-chat")
    tray, box = chat.get_by_alt_text("To send"), chat.get_by_label("Message", exact=True)
    large = saved(picture(2000, 1200), "BMP")  # the page has to scale it down
    chat.get_by_label("Pictures").set_input_files({"name": "a.bmp", "mimeType": "image/bmp", "buffer": large})
    for count, event in enumerate(("paste", "drop"), 2):
        box.evaluate(HAND_OVER, [event, [*saved(picture(200, 120, count))]])
        expect(tray).to_have_count(count)
    box.evaluate(HAND_OVER, ["drop", [*b"not a picture"]])
    expect(chat.get_by_role("alert")).to_contain_text("is not a JPEG")
    button(chat, "Remove picture").last.click()
    expect(tray).to_have_count(2)
    say(chat, "Which is larger?", 1)
    expect(chat.get_by_alt_text("Sent")).to_have_count(2)
    expect(tray).to_have_count(0)
    button(chat, "Inspect").click()
    expect(page.locator(".overlaid").last.locator("i")).to_have_count(24)


def following_a_link(notebook, page, folder):
    page.get_by_role("link", name="docs/workbench.md").click()
    expect(page.locator(".jp-MarkdownViewer h1")).to_contain_text("The workbench")


VISITS = [
    typing, branching, reading_markdown, inspecting, waiting_for_a_cell, stopping, planning, loading_again,
    reloading_and_closing, restarting, showing_pictures, following_a_link,
]  # fmt: skip
