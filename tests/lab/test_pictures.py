"""Pictures in the chat, the Inspector and a figure."""

import json

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

from qwlab import ConfigError, Probe, RequestError
from qwlab.lab.plots import plot_picture
from tests.support.engines import open_engine
from tests.support.pictures import ask, picture, reference, their_inputs, true_logprobs

WIDE, TALL = picture(230, 150), picture(90, 200, 2)
CHAT = [ask(WIDE, TALL, "Which?")]


@pytest.fixture(scope="module")
def engine(seeing):
    with open_engine(seeing) as engine:
        yield engine


@pytest.fixture(scope="module")
def attention(seeing):
    """transformers' weights [heads, keys], from the prompt's last token in the one attention layer."""
    model = reference.__wrapped__(seeing)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        return model(**their_inputs(seeing, CHAT), use_cache=False, output_attentions=True).attentions[-1][0, :, -1]


def test_attention_is_drawn_where_transformers_has_it(engine, attention):
    image = engine.tokenizer.apply_chat_template(CHAT).images[1]
    probe = Probe("attention", positions=-1, bins=image.span)
    reading = engine.chat(CHAT, max_new_tokens=0, probes=probe).probes["attention"]
    wanted = attention[:, image.start : image.end]
    np.testing.assert_allclose(reading.values[0, 0], np.c_[wanted, 1 - wanted.sum(1)], rtol=0, atol=1e-5)
    under, over = plot_picture(engine, reading, image).images
    plt.close("all")
    assert under.get_array().shape == (192, 96, 3) and under.get_extent() == over.get_extent()
    np.testing.assert_allclose(over.get_array(), 100 * wanted.mean(0).view(6, 3), rtol=0, atol=1e-3)
    for bins in (range(0), range(5, 0, -1), range(-1, 4), range(20_000)):
        with pytest.raises(RequestError, match="A range of bins"):
            engine.chat(CHAT, probes=Probe("attention", bins=bins))


def test_a_chat_keeps_its_pictures_through_branches_and_files(widgets, engine, seeing, attention, tmp_path):
    def check(reply, question="Which?", skip=0):
        lines = true_logprobs(seeing, [ask(WIDE, TALL, question)], reply.tokens)[1][-len(reply.tokens) - 1 : -1]
        wanted = lines[range(len(lines)), reply.tokens]
        np.testing.assert_allclose(reply.logprobs[skip:], wanted[skip:], rtol=0, atol=1e-4)

    chat = widgets.Chat(engine, max_new_tokens=4, ignore_eos=True).attach(WIDE).attach(TALL)
    assert chat.ask("long " * 500).wait().notice["failed"] and len(chat.attached) == 2
    check(chat.ask("Which?").wait().replies[0])
    assert not chat.attached and len(chat.turns[0]["pictures"]) == 2
    check(chat.branch(1, "x").wait().replies[0], skip=2)
    check(chat.edit("Why?").wait().replies[0], "Why?")
    chat.switch(1).save(path := tmp_path / "chat.json")
    chat = widgets.Chat(engine, path=path, max_new_tokens=4, ignore_eos=True)
    check(chat.regenerate().wait().replies[0])

    inspector = widgets.Inspector(engine, chat).wait()
    for drawn in inspector.cell["attention"]["pictures"]:
        wanted = attention[:, drawn["start"] :][:, : len(drawn["mass"][0])]
        np.testing.assert_allclose(drawn["mass"], wanted, rtol=0, atol=1e-5)
    assert len(inspector.cell["attention"]["pictures"]) == 2
    assert len(inspector.select(20).wait().cell["attention"]["pictures"]) == 1 and not inspector.notice

    stored = json.loads(path.read_text())
    stored["turns"][0]["images"] = ["https://pictures.invalid/a.png"]
    path.write_text(json.dumps(stored))
    with pytest.raises(ConfigError, match="not a PNG"):
        chat.load(path)
