"""FP8 pages and YARN_FACTOR against transformers."""

import json

import numpy as np
import pytest
import torch
from transformers import DynamicCache

from qwlab import BudgetError, Config, ConfigError, Probe
from qwlab.engine.planning import plan_for
from qwlab.lab.synthetic.presets import preset_metadata
from qwlab.lab.tiny import make_tiny
from tests.support.engines import GREEDY, MINIATURE, PLAIN, ids, reference, true_logprobs


class RoundingCache(DynamicCache):
    def update(self, keys, values, *args, **options):
        return super().update(*(t.to(torch.float8_e4m3fn).to(t.dtype) for t in (keys, values)), *args, **options)


def test_fp8_pages_give_what_transformers_does_with_a_rounded_cache(start, tmp_path):
    """One layer, since a number that rounds the other way would move all that follows it."""
    folder, tokens = make_tiny(tmp_path, PLAIN, num_hidden_layers=1), ids(24)
    with torch.no_grad():
        logits = reference(folder)(torch.tensor([tokens]), past_key_values=RoundingCache()).logits[0]
    got = start(folder, kv_cache_dtype="fp8").score(tokens)
    np.testing.assert_allclose(got, logits.log_softmax(-1)[range(23), tokens[1:]], rtol=0, atol=1e-4)
    assert np.abs(got - true_logprobs(folder, tokens)[range(23), tokens[1:]]).max() > 1e-3


def test_fp8_pages_are_planned_for_and_serve_drafts_forks_and_probes(start):
    plain, drafting = (start(MINIATURE, kv_cache_dtype="fp8", speculation=kind) for kind in ("off", "mtp"))
    pools = drafting.runtime.worker.pools
    assert drafting.runtime.plan.parts["pages"] == sum(t.nbytes for t in (*pools.pages, *pools.wide_pages))
    assert pools.pages.keys.itemsize == 1 and "FP8" in repr(drafting.runtime.plan)
    prompt = plain.tokenizer.encode("def __init__(self")
    reply = plain.complete(prompt, max_new_tokens=8, probes=[Probe("attention")], **GREEDY)
    assert np.allclose(reply.probes["attention"].values.sum(-1), 1, atol=1e-3)
    parent = drafting.create_sequence(prompt)
    first = list(drafting.generate(parent, 3, **GREEDY))
    assert first + list(drafting.generate(drafting.fork(parent), 5, **GREEDY)) == reply.tokens


def test_yarn_factor_does_what_the_model_cards_edit_does(start, family, tmp_path):
    folder, edited = (make_tiny(tmp_path / name, family, max_position_embeddings=64) for name in ("plain", "edited"))
    config = json.loads((edited / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    (edited / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 256}))
    tokens = ids(200)
    with pytest.raises(BudgetError, match="64 positions"):
        start(folder).score(tokens)
    wanted = true_logprobs(edited, tokens)[range(199), tokens[1:]]
    for model in (folder, edited):  # it replaces a config's own stretch
        engine = start(model, yarn_factor="4x")
        assert engine.status().max_sequence_length == 256
        np.testing.assert_allclose(engine.score(tokens), wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("name", "positions"), [("Qwen3-0.6B", 131_072), ("Qwen3.5-0.8B", 1_048_576)])
def test_a_factor_of_four_gives_the_model_cards_lengths(name, positions):
    assert plan_for(Config(env_file=False, yarn_factor=4), preset_metadata(name)).max_sequence_length == positions


@pytest.mark.parametrize("factor", ["0.5", "four", 1000, "nan"])
def test_a_bad_factor_is_refused(factor):
    with pytest.raises(ConfigError, match="from 1 to 64"):
        Config(env_file=False, yarn_factor=factor)
