"""More ranks change nothing. The truth is transformers' pass over the whole model."""

import pickle

import numpy as np
import pytest
import torch

import qwlab
from qwlab import EngineError, RequestError
from qwlab.lab.tiny import FAMILIES, Gptq, make_tiny
from qwlab.memory import plan_memory
from qwlab.worker.worker import DeviceWorker
from tests.support.engines import (
    EXACT,
    GREEDY,
    MINIATURE,
    assert_exact,
    assert_greedy,
    ids,
    loop_of,
    open_engine,
    run_exact,
)
from tests.support.pictures import ask, chat_exact, picture
from tests.worker.ranks import inside

DETAILED = EXACT | {"max_new_tokens": 6, "prompt_logprobs": True}


def assert_as_one_rank(engine, prompts, **settings):
    with open_engine(engine.folder, **settings) as alone:
        wanted = alone.batch(prompts, progress=False, **DETAILED)
    replies = engine.batch(prompts, progress=False, **DETAILED)
    for ours, theirs in zip(replies, wanted, strict=True):
        assert ours.tokens == theirs.tokens != []
        np.testing.assert_allclose(ours.prompt_logprobs, theirs.prompt_logprobs, rtol=0, atol=1e-4)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, rtol=0, atol=1e-4)
    return replies


@pytest.mark.parametrize("count", [2, 4])
def test_the_hybrid_int4_mixture(start, hybrid, count):
    engine, prompts = start(hybrid, count, overlap=True), [ids(150), ids(17, 1)]
    for prompt, reply in zip(prompts, assert_as_one_rank(engine, prompts), strict=True):
        assert_exact(engine, prompt, reply)
    assert engine.status().device == f"cpu: {count} ranks over gloo"


@pytest.mark.parametrize(
    ("family", "changes"),
    [(family, {}) for family in FAMILIES]
    + [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("glm4", {"gptq": Gptq(bits=8, sym=False, targets="all")}),
        ("qwen3_5", {"gptq": Gptq(group_size=-1, targets="all"), "num_attention_heads": 6, "num_key_value_heads": 3}),
    ],
)
def test_every_family(start, tmp_path, family, changes):
    engine = start(make_tiny(tmp_path, family, **changes))
    assert_exact(engine, ids(65), assert_as_one_rank(engine, [ids(65)])[0])


def test_weights_quantised_at_load(start, tmp_path):
    assert_as_one_rank(start(make_tiny(tmp_path, "qwen3_5"), quantize="int4"), [ids(33)], quantize="int4")


@pytest.mark.parametrize("drafted", [300, 700])
def test_speculation_with_the_draft_head_on_one_rank_or_both(start, drafted):
    folder, settings = (
        MINIATURE,
        {"speculation": "mtp", "draft_vocab_size": drafted},
    )
    with open_engine(folder, **settings) as alone:
        prompt = alone.tokenizer.encode("def read(self")
        run_exact(alone, prompt, 24)
    run_exact(engine := start(folder, **settings), prompt, 24)
    steps = [[(step.drafts, step.new_tokens) for step in each.trace.steps] for each in (alone, engine)]
    assert steps[0] == steps[1] and len(steps[0]) < 24


def test_smollm2(start, smollm2):
    assert_as_one_rank(start(smollm2), ["The capital of France is"])


def test_cached_prefixes_and_forks(start, hybrid):
    engine = start(hybrid)
    run_exact(engine, ids(300))
    assert run_exact(engine, ids(310)).cached_tokens == 288
    first = engine.create_sequence(ids(21))
    head = list(engine.generate(first, 3, **GREEDY))
    engine.extend(second := engine.fork(first), [7, 8])
    assert_greedy(engine, ids(21) + head + [7, 8], list(engine.generate(second, 4, **GREEDY)))
    assert_greedy(engine, ids(21) + head, list(engine.generate(first, 4, **GREEDY)))


def test_preempted_sequences_resume(start, hybrid):
    engine, prompts = start(hybrid, num_gpu_blocks=6, overlap=True), [ids(20, seed) for seed in range(4)]
    for prompt, reply in zip(prompts, engine.batch(prompts, progress=False, max_new_tokens=30, **EXACT), strict=True):
        assert_exact(engine, prompt, reply)
    assert engine.trace.count("preempt") > 0


def test_ranks_sample_alike_whatever_their_global_seeds(start, hybrid):
    engine, options = start(hybrid), {"max_new_tokens": 50, "temperature": 1, "seed": 5, "ignore_eos": True}
    loop_of(engine).worker.each(inside.seed_differently)
    tokens = engine.complete(ids(9), **options).tokens
    first, second = loop_of(engine).worker.each(inside.cursors)
    assert first == second
    assert len(engine.complete(ids(9), **options | {"seed": None}).tokens) == 50  # a step compares the ranks' tokens
    first, second = loop_of(engine).worker.each(inside.cursors)
    assert first == second
    with open_engine(hybrid) as alone:
        assert tokens == alone.complete(ids(9), **options).tokens


def test_unequal_cards_share_the_plan_of_the_tighter(start, hybrid):
    engine = start(hybrid)
    config = engine.config.replace(max_gpu_memory_gb=48, max_num_seqs=4, max_num_batched_tokens=64, prefix_cache=False)

    def alone(free):
        return plan_memory(
            engine.model.spec, config, weight_bytes=0, dtype="float32", on_gpu=True, free_bytes=free, ranks=2
        )

    def room_for(pages):
        low, high = 0, 2**33
        while high - low > 1:
            low, high = (low, middle) if alone(middle := (low + high) // 2).pages >= pages else (middle, high)
        return high

    free = [room_for(100), room_for(60)]
    assert [alone(each).pages for each in free] == [100, 60]
    assert loop_of(engine).worker.each(inside.plan_with, config, free) == [alone(free[1])] * 2


def test_memory_is_reported_for_each_rank(start, hybrid):
    engine = start(hybrid)
    devices = engine.memory().devices
    assert [device.device for device in devices] == ["rank 0, cpu", "rank 1, cpu"]
    for device, held in zip(devices, loop_of(engine).worker.each(inside.bytes_held), strict=True):
        assert held.items() <= device.parts.items()
    with open_engine(hybrid) as alone:
        whole = alone.memory().devices[0]
    assert (devices[0].pages, devices[0].slots) == (whole.pages, whole.slots)
    assert [2 * devices[0].parts[part] for part in ("pages", "state")] == [whole.parts["pages"], whole.parts["state"]]
    mean = sum(device.parts["weights"] for device in devices) / 2
    assert qwlab.plan(engine.config).parts["weights"] == pytest.approx(mean, rel=0.02)


def test_any_call_reaches_the_ranks_and_a_refusal_by_all_does_no_harm(start, hybrid):
    engine = start(hybrid)
    with pytest.raises(RequestError, match="no such thing"):
        loop_of(engine).worker.each(inside.refuse)
    with pytest.raises(EngineError, match="TENSOR_PARALLEL_SIZE=1"):
        engine.model.blocks[0]
    assert loop_of(engine).worker.each(DeviceWorker.warm_up) == [None, None]
    with engine.eager(kernels=False):
        run_exact(engine, ids(5))


def test_the_kernels_can_be_sent_to_a_rank():
    kernels = pytest.importorskip("qwlab.kernels")
    assert pickle.loads(pickle.dumps(kernels.TRITON)) == kernels.TRITON


@pytest.mark.parametrize(("count", "size"), [(2, 100), (2, 2**20 + 3), (4, 100_000)])
def test_every_rank_gets_the_same_bits_of_a_sum(running, count, size):
    first, *others = running(count).call(inside.add_up, size)
    assert all(torch.equal(other, first) for other in others)
    terms = torch.stack([inside.terms(rank, size) for rank in range(count)]).double()
    rounding = (count - 1) * torch.finfo(first.dtype).eps / 2 * terms.abs().sum(0)  # the most, in any order
    assert ((first - terms.sum(0)).abs() <= rounding).all()


def test_images_in_chunks_with_drafts(start, seeing):
    engine = start(seeing, max_num_batched_tokens=24, speculation="mtp")
    engine.runtime.drafting = "always"
    for seed in (0, 1):
        chat_exact(engine, [ask("Look: ", picture(230, 150, seed), "?")])
