"""Any mix of features gives the tokens of a plain run: one rank, one sequence at a time, no cache and no drafts."""

import json
import math
import random
import shutil
from collections import Counter
from functools import cache
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from qwlab import Ablate, MaskExperts, Probe, Project, Steer
from qwlab.lab.random_adapter import write_random_adapter
from qwlab.lab.tiny import FAMILIES, Gptq, make_tiny, read_tensors, write_tensors, write_tokenizer
from tests.support.paths import FIXTURES
from tests.support.pictures import ask, make_seeing, picture
from tests.worker.ranks.conftest import running, start  # noqa: F401

# isort: split
from tests.loader.formats.test_fp8 import make_pair
from tests.support.engines import GREEDY, VOCAB, assert_idle, ids, loop_of, open_engine, pretend_graphs, user

GGUF = FIXTURES / "llama_cpp"
SEED, DRAWS, LONGEST = 103, 20, 64
# Forms that come in one family only: files that the real quantisers wrote, and a model that sees.
WRITTEN = {"awq": "qwen3", "auto_round": "qwen3_5_moe", "compressed_nvfp4": "qwen3_5", "modelopt_mixed": "qwen3_5_moe"}
FIXED = WRITTEN | {"images": "qwen3_5"}
# The features, and how often each of their values comes up.
DECKS = {
    "family": [*FAMILIES, "qwen3_5_moe", "qwen3_5"],
    "form": ["plain", "gptq", "gguf", "int4", "fp8", "int8", "images", *FIXED],
    "ranks": [1, 1, 1, 1, 2],
    "chunk": [4, 5, 13, 32, 512],
    "cache": [True, True, True, False],
    "speculation": ["off", "ngram", "mtp", "mtp"],  # a checkpoint with no draft head gets ngram
    "adapter": [True, True, False],
    "pressure": [True, True, False],  # a pool that holds one longest sequence, or eight
    "offload": [True, False],  # where there are experts
    "pages": ["auto", "auto", "fp8"],  # lossy, so the plain run has them too
    "saved": [True, False],  # where there is a prefix cache
}
AGAIN = {"max_new_tokens": 2, "probes": None, "steer": None, "prompt_logprobs": False}  # may read the cache


def add_draft_head(folder):
    """A copy of the last block, which has attention."""
    tensors, config = read_tensors(folder), json.loads((folder / "config.json").read_bytes())
    last, size = f"model.layers.{config['num_hidden_layers'] - 1}.", config["hidden_size"]
    head = {name.replace(last, "mtp.layers.0."): t.clone() for name, t in tensors.items() if name.startswith(last)}
    head |= {
        f"mtp.{name}.weight": torch.zeros(size) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    write_tensors(folder, tensors | head | {"mtp.fc.weight": torch.eye(size).repeat(1, 2)})
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))


def with_text(source, folder):
    """A copy with a tokenizer, and a vocabulary that holds it."""
    tensors, config = read_tensors(source), json.loads((source / "config.json").read_bytes())
    generator = torch.Generator().manual_seed(0)
    for name, old in tensors.items():
        if name.endswith(("embed_tokens.weight", "lm_head.weight")):
            tensors[name] = torch.randn(VOCAB, old.shape[1], generator=generator).to(old.dtype) * old.std()
    write_tensors(shutil.copytree(source, folder), tensors)
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": VOCAB}))
    write_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def checkpoint(family, form):
        """A model, and an adapter for it."""
        root, hybrid = tmp_path_factory.mktemp(family), family.startswith("qwen3_5")
        fields = {"num_hidden_layers": 2, "tie_word_embeddings": family == "qwen3_5"}
        fields |= {"layer_types": ["linear_attention", "full_attention"]} if hybrid else {}
        if form == "gguf":
            path = GGUF / f"{family.replace('_', '')}.gguf"
        elif form == "images":
            path = make_seeing(root / "model")
        elif form in WRITTEN:
            path = with_text(FIXTURES / "quantisers" / form, root / "model")
        elif form == "fp8":
            path = make_pair(root, family, (32, 32), **fields)[0]
        else:
            path = make_tiny(root / "model", family, gptq=Gptq(targets="all") if form == "gptq" else None, **fields)
        if hybrid and form not in ("gguf", *FIXED):
            add_draft_head(path)
        return path, write_random_adapter(root / "adapter", path, 4)

    return checkpoint


def deal(seed, count):
    """Each feature comes from a shuffled deck of its own, so that a few mixes hold every value and any can meet."""
    draw = random.Random(seed)
    decks = [draw.sample((deck * count)[:count], count) for deck in DECKS.values()]
    mixes = [
        SimpleNamespace(seed=draw.getrandbits(32), **dict(zip(DECKS, hand, strict=True)))
        for hand in zip(*decks, strict=True)
    ]
    for mix in mixes:
        mix.family = FIXED.get(mix.form, mix.family)
        mix.offload &= mix.family.endswith(("moe", "next"))
        mix.saved &= mix.cache
        if mix.speculation == "mtp" and (mix.form in ("gguf", *WRITTEN) or not mix.family.startswith("qwen3_5")):
            mix.speculation = "ngram"
        if mix.form == "gguf" and mix.family.endswith(("moe", "next")):
            mix.ranks = 1  # those files' experts are one group wide, and splitting them is refused
    return mixes


def draw_settings(draw, mix):
    page_size = draw.choice([4, 16])
    return {
        "block_size": page_size,
        "num_gpu_blocks": (1 if mix.pressure else 8) * LONGEST // page_size,
        "high_watermark": draw.choice([0.9, 1]),
        "max_num_batched_tokens": mix.chunk,
        "max_num_seqs": min(draw.choice([1, 3, 5, 9]), mix.chunk),
        "prefix_cache": mix.cache,
        "max_snapshots": draw.choice([1, 8]),
        "speculation": mix.speculation,
        "draft_vocab_size": draw.choice([122, 10**6]),
        "expert_offload": "on" if mix.offload else "off",
        "overlap": draw.random() < 0.7,
    }


def draw_options(draw, engine):
    """A random model repeats itself, and so accepts drafts, once it has only a few letters to choose from."""
    spec, letters = engine.model.spec, [engine.tokenizer.encode(letter)[-1] for letter in "xyz"]
    options = {"seed": draw.randrange(99), "temperature": draw.choice([0, 1]), "ignore_eos": True}
    options |= {"logit_bias": dict.fromkeys(letters[: draw.choice([2, 3])], 30)}
    options |= {"adapter": draw.choice([None, *engine.list_adapters()])}
    extras = [
        {"stop": ["xyx", "zy", "yyyyy"]},
        {"stop_token_ids": letters[2:]},
        {"frequency_penalty": 0.3, "repetition_penalty": 1.2},
        {"steer": Steer(0, [draw.gauss(0, 1) for _ in range(spec.hidden_size)])},
        {"steer": MaskExperts(None, 0)} if spec.experts else {},
    ]
    return options | (draw.choice(extras) if draw.random() < 0.6 else {})


def draw_item(draw, engine):
    item = {"prompt": ids(draw.choice([1, 9, 17, 20]), draw.randrange(2)), **draw_options(draw, engine)}
    extras = [
        {"prompt_logprobs": True},
        {"probes": Probe("hidden", -1, slice(-1, len(item["prompt"]) + 3))},
        {"json_schema": {"enum": ["xyxyx", "yzzy"]}, "ignore_eos": False},
        {"prompt": ids(LONGEST - draw.randint(2, 9))},  # ends at MAX_SEQUENCE_LENGTH
        {"steer": Ablate("mixer", 0, positions=-1)},
        {"steer": Project(0, [draw.gauss(0, 1) for _ in range(engine.model.spec.hidden_size)], positions="reply")},
    ]
    return item | {"max_new_tokens": draw.randint(8, 22)} | (draw.choice(extras) if draw.random() < 0.5 else {})


def work(engine, seed, file=None):
    """A batch, more of its prompts, a session, a fork that goes on after a stop string, and a cache from a file."""
    draw = random.Random(seed)
    items = [draw_item(draw, engine) for _ in range(4)]
    replies = engine.batch(items, logprobs=0, progress=False)
    again = [
        item | {"prompt": (item["prompt"] + reply.tokens)[: LONGEST - 2], **AGAIN}
        for item, reply in zip(items, replies, strict=True)
    ]
    replies += engine.batch(again, logprobs=0, progress=False)

    messages, options = [user("a")], draw_options(draw, engine)
    for _ in range(2):
        replies.append(engine.chat(messages, session_id=0, max_new_tokens=7, logprobs=0, **options))
        messages += [{"role": "assistant", "content": replies[-1].text}, user("b")]

    if engine.status().image_input:
        chats = [[ask(picture(64, 96, n // 2), "ab"[n % 2])] for n in range(4)]
        replies += engine.batch(chats, max_new_tokens=6, logprobs=0, progress=False, **draw_options(draw, engine))

    if file:
        engine.save_cache(ids(40, 5), file)
        engine.clear_cache()
        engine.load_cache(file)
    replies.append(engine.complete(ids(42, 5), max_new_tokens=3, logprobs=0, **GREEDY))
    assert bool(replies[-1].cached_tokens) == bool(file)

    parent, options = engine.create_sequence(ids(7)), draw_options(draw, engine)
    stream = engine.generate(parent, 14, **options)
    head = list(islice(stream, draw.randint(4, 9)))
    child = engine.fork(parent)
    branch = engine.generate(child, 6, **draw_options(draw, engine))
    tokens = [head, list(branch), list(stream)]
    tokens.append(list(engine.generate(child, 9, **options | {"stop": ["xx", "yy", "zz", "xy"], "steer": None})))
    return replies, [*tokens, list(engine.generate(child, 3, adapter=options["adapter"], **GREEDY))]


def assert_alike(got, wanted):
    assert (got.error, got.tokens, got.text, got.finish_reason) == (
        None,
        wanted.tokens,
        wanted.text,
        wanted.finish_reason,
    )
    np.testing.assert_allclose(got.logprobs, wanted.logprobs, rtol=0, atol=1e-4)
    np.testing.assert_allclose(got.prompt_logprobs or [], wanted.prompt_logprobs or [], rtol=0, atol=1e-4)
    if wanted.probes:
        np.testing.assert_allclose(got.probes["hidden"].values, wanted.probes["hidden"].values, rtol=0, atol=1e-4)


def compare(mix, checkpoint, start_ranks, file):
    """Returns what happened in the run."""
    draw, quantize = random.Random(mix.seed), mix.form if mix.form.startswith("int") else None
    path, adapter = checkpoint(mix.family, "plain" if quantize else mix.form)
    model = {"quantize": quantize, "max_sequence_length": LONGEST, "kv_cache_dtype": mix.pages}
    settings, padded = draw_settings(draw, mix), draw.random() < 0.7
    print(mix, settings, f"{padded=}")

    with open_engine(path, prefix_cache=False, max_num_seqs=1, speculation="off", **model) as plain:
        if mix.adapter:
            plain.add_adapter("a", adapter)
        wanted_replies, wanted_tokens = work(plain, mix.seed)
        assert not any(reply.cached_tokens for reply in wanted_replies[:8]) and not plain.trace.count("preempt")

    engine, replayed = (start_ranks if mix.ranks > 1 else open_engine)(path, **model, **settings), []
    if mix.adapter:
        engine.add_adapter("a", adapter)
    engine.runtime.drafting = draw.choice(["always", "auto"])
    if mix.ranks == 1:
        for pool in *(pools := loop_of(engine).worker.pools).pages, *pools.slots:
            pool.fill_(math.nan)
        replayed = pretend_graphs(engine) if padded else []
    replies, tokens = work(engine, mix.seed, file if mix.saved else None)
    for got, wanted in zip(replies, wanted_replies, strict=True):
        assert_alike(got, wanted)
    assert tokens == wanted_tokens
    assert_idle(engine)
    assert (len(engine.memory().devices), engine.status().speculation) == (mix.ranks, mix.speculation)

    steps = engine.trace.steps
    assert max(step.prompt_tokens for step in steps) <= mix.chunk
    accepted = sum(step.new_tokens - step.rows for step in steps if step.drafts and step.new_tokens > step.rows)
    hits = sum(reply.cached_tokens > 0 for reply in replies[:8])  # the rest are a session's, which need no prefix cache
    events = {"hit": hits, "preemption": engine.trace.count("preempt"), "accepted draft": accepted}
    settings = {"on two ranks": mix.ranks > 1, "with a recurrent state": mix.family.startswith("qwen3_5")}
    settings |= {"beside an adapter": mix.adapter, "on quantised weights": mix.form not in ("plain", "images")}
    settings |= {"with offloaded experts": mix.offload, "on FP8 pages": mix.pages == "fp8"}
    settings |= {"beside images": mix.form == "images", "beside a saved cache": mix.saved}
    return Counter(
        {f"{event} {where}": count * holds for event, count in events.items() for where, holds in settings.items()}
        | {f"accepted {kind} draft": accepted * (mix.speculation == kind) for kind in ("ngram", "mtp")}
        | {
            "hit, preemption and accepted draft in one run": all(events.values()),
            "rejected draft": sum(step.rows + step.drafts > step.new_tokens for step in steps if step.drafts),
            "full chunk": sum(step.prompt_tokens == mix.chunk for step in steps),
            "padded round with an adapter": sum(shape.width > 1 and shape.adapted for shape in replayed),
            "padded steered step": sum(shape.steered for shape in replayed),
        }
    )


def test_any_mix_of_features_gives_the_plain_tokens(checkpoint, start, tmp_path):  # noqa: F811
    mixes, seen = deal(SEED, DRAWS), Counter()
    assert {name: {getattr(mix, name) for mix in mixes} for name in DECKS} == {n: set(d) for n, d in DECKS.items()}
    for mix in mixes:
        seen.update(compare(mix, checkpoint, start, tmp_path / "cache"))
    assert [kind for kind, count in seen.items() if not count] == [], seen
