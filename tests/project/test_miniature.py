"""The trained miniature in data/: small, equal to transformers, and with something learnt."""

import copy
import json
import math
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from data.miniature import export
from data.miniature.network import DRAFTS, EXPERTS, VOCAB
from qwlab.lab.tiny import reference_model
from tests.support.engines import open_engine, run_exact, user
from tests.support.paths import DATA

FOLDER = DATA / "miniature"
HELD_OUT = ["json/decoder.py", "sched.py", "wsgiref/handlers.py"]


@pytest.fixture(scope="module")
def engine():
    with open_engine(FOLDER) as opened:
        yield opened


@pytest.fixture(scope="module")
def reference():
    return reference_model(FOLDER)


@pytest.fixture(scope="module")
def ids(engine):
    """A window from the middle of each of three files that the training never read."""
    assert set(HELD_OUT) <= set(json.loads((FOLDER / "provenance.json").read_bytes())["held_out"]["files"])
    texts = [(Path(sysconfig.get_path("stdlib")) / name).read_text("utf-8") for name in HELD_OUT]
    return torch.tensor([engine.tokenizer.encode(text[len(text) // 2 :])[: 256 + DRAFTS] for text in texts])


@pytest.fixture(scope="module")
def trained_logits(ids):
    with torch.no_grad():
        return export.load(FOLDER)(ids)[0]


def test_it_is_under_4_mb():
    assert sum(path.stat().st_size for path in FOLDER.iterdir() if path.is_file()) < 4_000_000


def test_the_engine_equals_transformers(engine, ids):
    run_exact(engine, ids[0, :131].tolist(), 16, prompt_logprobs=True)


def test_the_network_that_was_trained_equals_transformers(reference, ids, trained_logits):
    torch.testing.assert_close(trained_logits[0], reference(ids[:, :-DRAFTS]).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("length", [1, 65])
def test_the_trained_drafts_equal_a_block_of_transformers_fed_its_own_output(reference, ids, trained_logits, length):
    stored = load_file(FOLDER / "model.safetensors")
    mtp = {name.removeprefix("mtp."): tensor.float() for name, tensor in stored.items() if name.startswith("mtp.")}
    gate, up, down = (
        torch.stack([mtp[f"layers.0.mlp.experts.{expert}.{matrix}_proj.weight"] for expert in range(EXPERTS)])
        for matrix in ("gate", "up", "down")
    )
    mtp |= {"layers.0.mlp.experts.gate_up_proj": torch.cat([gate, up], 1), "layers.0.mlp.experts.down_proj": down}
    block, body = copy.deepcopy(reference.model.layers[-1]), reference.model
    block.load_state_dict({name: mtp[f"layers.0.{name}"] for name in block.state_dict()})

    def norm(name, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + mtp[f"{name}.weight"])

    hidden = body(ids[:1, :length]).last_hidden_state
    for draft in range(1, DRAFTS + 1):
        rows = hidden.shape[1]
        embedded = norm("pre_fc_norm_embedding", body.embed_tokens(ids[:1, 1 : rows + 1]))
        x = torch.cat([embedded, norm("pre_fc_norm_hidden", hidden)], -1) @ mtp["fc.weight"].T
        angles = body.rotary_emb(x, torch.arange(rows).expand(3, 1, rows))
        mask = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
        last = norm("norm", block(x, position_embeddings=angles, attention_mask=mask))[:, -1:]
        torch.testing.assert_close(
            trained_logits[draft][0, length - 1], reference.lm_head(last)[0, 0], rtol=0, atol=1e-3
        )
        hidden = torch.cat([hidden, last], 1)


def test_held_out_perplexity_is_far_below_chance(engine, ids):
    assert math.exp(-np.mean([engine.score(row) for row in ids.tolist()])) < VOCAB / 30


def test_drafts_often_agree_with_the_model(trained_logits):
    own, *drafts = (logits.argmax(-1) for logits in trained_logits)
    assert own.flatten().bincount().max() < 0.2 * own.numel()  # or one token would do as every draft
    for shift, draft in enumerate(drafts, 1):
        assert (draft[:, :-shift] == own[:, shift:]).float().mean() > 0.4


def test_routing_spreads_in_every_block(reference, ids):
    routers = reference.model(ids, output_router_logits=True).router_logits
    assert len(routers) == 4
    for logits in routers:
        chosen = logits.topk(2).indices.flatten()
        shares = chosen.bincount(minlength=EXPERTS) / len(chosen)
        assert 0.25 / EXPERTS < shares.min() and shares.max() < 2.5 / EXPERTS


@pytest.mark.parametrize(("thinking", "opening"), [(None, "<think>\n\n</think>\n\n"), (True, "<think>\n")])
def test_the_chat_template_writes_the_prompts_of_the_training(engine, thinking, opening):
    prompt = engine.tokenizer.encode(f"<|im_start|>user\nExplain: Sets<|im_end|>\n<|im_start|>assistant\n{opening}")
    reply = engine.chat([user("Explain: Sets")], thinking=thinking, max_new_tokens=4, temperature=0, logprobs=1)
    plain = engine.complete(prompt, max_new_tokens=4, temperature=0, logprobs=1)
    assert (reply.prompt_tokens, reply.tokens) == (len(prompt), plain.tokens)
    np.testing.assert_allclose(reply.logprobs, plain.logprobs, rtol=0, atol=1e-4)
