"""The Inspector shows what the probes say, and asks only for what is in view."""

import numpy as np
import pytest

from qwlab import Ablate, Config, InferenceEngine, MaskExperts, Probe, RequestError
from qwlab.lab import plots
from qwlab.lab.tiny import make_tiny
from tests.lab.conftest import HOSTILE
from tests.support.engines import MINIATURE

TEXT = "The quick brown fox jumps over the lazy dog."
CLOSE = {"abs": 2e-5}  # the page gets five decimals


def test_its_numbers_are_the_probes(widgets, engine):
    probes = engine.complete(TEXT, max_new_tokens=0, probes=["lens", "routing", "decay", "attention"]).probes
    inspector = widgets.Inspector(engine, TEXT).select(20, 0).wait()
    start, lens = inspector.grid["start"], probes["lens"]
    assert "".join(inspector.grid["read"]) == TEXT[start : start + 12] and start <= 20 < start + 12
    shares = np.array([[share for _, share in row] for row in inspector.grid["cells"]])
    assert shares == pytest.approx(np.exp(lens.values[start : start + 12, :, 0].T), **CLOSE)
    for text, token in zip(dict(inspector.cell["lens"]), lens.ids[20, 0], strict=False):
        assert token > 127 or text == chr(token)
    assert inspector.cell["forgotten"] == pytest.approx(1 - probes["decay"].values[20, 0], **CLOSE)

    cell, routing = inspector.select(20, 1).wait().cell, probes["routing"]
    assert dict(cell["experts"]) == pytest.approx(
        dict(zip(routing.ids[20, 1], routing.values[20, 1], strict=True)), **CLOSE
    )
    assert "".join(cell["attention"]["texts"]) == TEXT[:21] and "forgotten" not in cell
    assert np.array(cell["attention"]["mass"]) == pytest.approx(probes["attention"].values[20, 0, :, :21], **CLOSE)


def test_a_long_text_is_read_once_and_little_is_sent(widgets, tiny):
    with InferenceEngine(Config(env_file=False, model_path=tiny, device="cpu", max_sequence_length=8192)) as engine:
        inspector = widgets.Inspector(engine, TEXT * 120).wait()
        engine.trace.clear()
        attention = inspector.select(-30).wait().cell["attention"]
        assert sum(step.prompt_tokens for step in engine.trace.steps) < 600
    assert len(inspector.readings["lens"].positions) == 12 and len(inspector.grid["text"]) <= 108
    assert attention["width"] == 6 and attention["texts"][1] == TEXT[6:22]
    assert np.sum(attention["mass"], 1) == pytest.approx(1, abs=0.01)


def test_a_switch_shows_the_edited_reply_beside_the_plain_one(widgets, engine):
    inspector = widgets.Inspector(engine, TEXT).select(20, 1).wait()
    expert = inspector.cell["experts"][0][0]
    inspector.toggle("expert", 1, expert).toggle("head", 0, 2).wait()
    greedy, edits = {"temperature": 0, "max_new_tokens": 32}, [MaskExperts(1, expert), Ablate("heads", 0, heads=[2])]
    plain, edited = (engine.complete(TEXT[:21], steer=steer, **greedy).text for steer in (None, edits))
    assert (inspector.comparison["plain"], inspector.comparison["edited"]) == (plain, edited) and plain != edited
    with pytest.raises(RequestError):
        inspector.toggle("expert", 1, 8)
    assert inspector.toggle("expert", 1, expert).toggle("head", 0, 2).wait().comparison == {}


def test_it_shows_a_chats_turn_on_that_turns_own_tokens(widgets, engine):
    chat = widgets.Chat(engine, temperature=0, max_new_tokens=8, ignore_eos=True).ask("One").wait().ask(HOSTILE).wait()
    inspector, reply = widgets.Inspector(engine, chat).wait(), chat.replies[1]
    assert inspector.tokens[reply.prompt_tokens :] == reply.tokens
    column = reply.prompt_tokens - 1 - inspector.grid["start"]
    assert inspector.grid["cells"][-1][column][1] == pytest.approx(np.exp(reply.logprobs[0]), abs=1e-4)
    assert "<script" not in inspector.select(reply.prompt_tokens - 14).wait()._static()[1]
    assert "&lt;script" in inspector._static()[1]
    assert widgets.Inspector(engine, reply).wait().tokens == inspector.tokens
    chat.inspect(0)
    assert inspector.wait().tokens[-8:] == chat.replies[0].tokens


def test_it_keeps_no_readings_of_an_engine_that_was_replaced(widgets, engine):
    inspector = widgets.Inspector(engine, engine.complete(TEXT, max_new_tokens=0)).wait()
    with InferenceEngine(Config(env_file=False, model_path=MINIATURE, device="cpu")) as other:
        inspector.engine = other
        assert "closed" in inspector.notice["text"]
        assert inspector.select(-1).wait().tokens == other.tokenizer.encode(TEXT) and not inspector.notice
        assert len(inspector.grid["cells"]) == 4


def test_the_figure_of_the_lens_has_its_tokens_at_forty_layers(tmp_path):
    model = make_tiny(tmp_path, "llama", num_hidden_layers=40, hidden_size=32, intermediate_size=32)
    with InferenceEngine(Config(env_file=False, model_path=model, device="cpu")) as engine:
        reading = engine.complete("abc", max_new_tokens=0, probes=Probe("lens")).probes["lens"]
        ax = plots.plot_reading(engine, reading)
    labels = [text.get_text() for text in ax.texts[1:]]
    assert len(labels) == 120 and all(labels) and not any("ufffd" in label for label in labels)
    assert ax.texts[1].get_fontsize() > 7
