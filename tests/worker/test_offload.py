"""EXPERT_OFFLOAD changes no result, and is planned for."""

import pytest
import torch

import qwlab
from qwlab import BudgetError, Config, ConfigError, MaskExperts, Probe
from qwlab.engine.planning import plan_for
from qwlab.lab.random_adapter import write_random_adapter
from qwlab.lab.synthetic.presets import preset_metadata
from qwlab.lab.tiny import Gptq, make_tiny
from qwlab.memory import plan_memory
from qwlab.ops.offload import ExpertCache, ExpertPool, fetch
from qwlab.report import GIB
from qwlab.worker import device
from qwlab.worker import start as starting
from tests.support.engines import EXACT, MINIATURE, ids, run_exact
from tests.support.paths import ROOT

MOE = "qwen3_5_moe"
HEADLINE = preset_metadata("Qwen3.5-35B-A3B-GPTQ-Int4", None)


def planned(gib, **settings):
    return plan_for(Config(env_file=False, max_gpu_memory_gb=gib, **settings), HEADLINE)


def replies(engine, **options):
    done = engine.batch([ids(70), ids(9, 1), ids(33, 2)], max_new_tokens=6, progress=False, **EXACT | options)
    return [(reply.tokens, reply.logprobs) for reply in done]


def test_it_gives_what_transformers_does_and_reports_its_cache(start):
    engine = start(MOE, expert_offload="on")
    run_exact(engine, ids(40), new=30)
    memory, steps = engine.memory().devices[0], list(engine.trace.steps)
    picks = engine.runtime.spec.experts.picks * len(engine.model.blocks)
    assert all(step.experts_wanted == picks >= step.experts_fetched for step in steps[1:])
    fetched, wanted = sum(s.experts_fetched for s in steps), sum(s.experts_wanted for s in steps)
    assert 0 < memory.expert_hit_rate == 1 - fetched / wanted < 1 and memory.expert_share == 0.5
    assert memory.parts["weights"] + memory.host_bytes == engine.model.nbytes
    assert qwlab.plan(engine.config).host == engine.runtime.plan.host
    assert "in host memory" in repr(engine.memory()) and "hit rate" in repr(engine.trace)


@pytest.mark.parametrize("kind", ["act order", "gguf", "rounded", "drafts", "two ranks"])
def test_it_changes_no_bit(start, tmp_path, kind):
    model, settings = {
        "act order": lambda: (make_tiny(tmp_path, MOE, gptq=Gptq(desc_act=True, sym=False)), {}),
        "gguf": lambda: (ROOT / "tests/fixtures/llama_cpp/qwen35moe.gguf", {}),
        "rounded": lambda: ("qwen3_moe", {"quantize": "int8"}),
        "drafts": lambda: (MINIATURE, {"speculation": "mtp"}),
        "two ranks": lambda: (MOE, {"tensor_parallel_size": 2}),
    }[kind]()
    engine = start(model, expert_offload="on", **settings)
    assert replies(engine) == replies(start(model, **settings))
    assert engine.trace.expert_hit_rate < 1


def test_adapters_probes_and_masks_work_as_ever(start, tiny, tmp_path):
    results, adapter = [], write_random_adapter(tmp_path, tiny(MOE))
    for offload in ("on", "off"):
        engine = start(MOE, expert_offload=offload)
        engine.add_adapter("a", adapter)
        options = {"adapter": "a", "steer": MaskExperts([1], [0, 3]), "probes": [Probe("routing")]}
        reply = engine.complete(ids(20), max_new_tokens=5, **EXACT | options)
        results.append((reply.logprobs, reply.probes["routing"].ids.tolist()))
    assert results[0] == results[1]


def test_an_edit_to_an_expert_reaches_the_cache(start):
    engines = [start(MOE, expert_offload=offload) for offload in ("on", "off")]
    before = replies(engines[0])
    for engine in engines:
        for block in engine.model.blocks:
            block.ffn.down.mul_(3)
    assert before != replies(engines[0]) == replies(engines[1])


def test_an_edit_to_an_expert_reaches_a_reply_that_is_under_way(start):
    def reply(offload):
        engine = start(MOE, expert_offload=offload)
        next(stream := engine.stream(ids(9), max_new_tokens=6, **EXACT))
        next(stream)
        for block in engine.model.blocks:
            block.ffn.down.mul_(3)
        return [(piece.tokens, piece.logprobs) for piece in stream]

    assert reply("on") == reply("off") != []


def test_the_least_recently_used_go_first_but_a_long_prompt_leaves_the_rest_alone():
    stacks = [(torch.arange(2.0)[:, None] + 2 * block,) for block in range(6)]
    pool = ExpertPool(stacks, 5, torch.zeros(2, dtype=torch.int64))
    caches = [ExpertCache(pool, index, each) for index, each in enumerate(stacks)]
    for block in (0, 1, 2, 3, 4, 0, 5):
        fetch(caches[block], torch.tensor([0]), True)
    assert sorted(pool.stacks[0].flatten().tolist()) == [0, 4, 6, 8, 10]
    assert pool.tally.tolist() == [7, 6] and not caches[0].keeps(100, 1)
    for cache in caches * 2:
        fetch(cache, torch.tensor([1]), False)
    assert sum(expert % 2 == 0 for expert in pool.stacks[0].flatten().tolist()) == 3


def test_auto_offloads_only_what_the_length_needs():
    assert not planned(48, max_sequence_length=250_000).host and not planned(32).host
    assert not planned(24, max_sequence_length=4096).host and not planned(24, expert_offload="off").host
    default = planned(24)
    assert (default.max_sequence_length, default.speculation, default.seats) == (32_768, "off", 1)
    shares = [planned(gib, max_sequence_length=250_000).expert_share for gib in (16, 24)]
    assert 0.15 < shares[0] < shares[1] < default.expert_share <= 1


@pytest.mark.parametrize("gib", [9, 12, 16, 24, 80])
def test_a_plan_that_offloads_keeps_to_its_budget(gib):
    plan = planned(gib, expert_offload="on")
    longest = planned(gib, expert_offload="on", max_sequence_length=plan.longest_possible)
    assert all(each.fits and each.total_bytes <= (gib - 2) * GIB for each in (plan, longest))
    assert plan.host_bytes + plan.parts["weights"] == HEADLINE.weight_bytes(2)


@pytest.mark.parametrize("gib", [9, 12, 13])
def test_the_longest_length_that_is_promised_still_fits_once_the_weights_are_loaded(gib):
    loaded = 3_988_783_104  # what CUDA's allocator reserved for them on an H200, with its gaps
    promised = planned(gib, max_sequence_length=262_144)
    config = Config(env_file=False, max_gpu_memory_gb=gib, max_sequence_length=promised.longest_possible)
    plan = plan_memory(HEADLINE.spec, config, weight_bytes=loaded, dtype="bfloat16", on_gpu=True, host=promised.host)
    assert plan.fits and plan.longest_possible < plan.max_sequence_length + 2000


def test_long_steps_do_not_take_the_last_snapshots():
    tight, roomy = planned(8, safety_margin_gb=1), planned(12)
    assert (tight.step_tokens, tight.slots - tight.seats, tight.max_sequence_length) == (2048, 3, 32_768)
    assert (roomy.step_tokens, roomy.slots - roomy.seats) == (8192, 3)


def test_a_million_tokens_fit_in_24_gib():
    plan = planned(24, kv_cache_dtype="fp8", yarn_factor=4, max_sequence_length=1_001_000)
    assert plan.fits and plan.slots > plan.seats


def test_a_model_without_experts_is_refused(start):
    with pytest.raises(ConfigError, match="no experts"):
        start(expert_offload="on")


def test_too_little_host_memory_is_an_error_unless_the_model_fits_without(monkeypatch, caplog):
    monkeypatch.setattr(starting, "free_host_bytes", lambda: 10 * GIB)

    def settled(gib, **settings):
        config = Config(env_file=False, device="cuda", max_gpu_memory_gb=gib, **settings)
        return starting.settle_here(config, HEADLINE, 1, 80 * GIB)[0].expert_offload

    assert settled(24) == "off" and "10.0 is available" in caplog.text
    for gib, settings in [(16, {}), (24, {"expert_offload": "on"})]:
        with pytest.raises(BudgetError, match="GiB of host memory"):
            settled(gib, **settings)


@pytest.mark.parametrize(("gib", "offload", "told"), [(16, "auto", True), (16, "on", False), (48, "auto", False)])
def test_offloading_that_was_not_asked_for_is_announced(monkeypatch, caplog, gib, offload, told):
    monkeypatch.setattr(starting, "free_host_bytes", lambda: 100 * GIB)
    config = Config(env_file=False, device="cuda", max_gpu_memory_gb=gib, expert_offload=offload)
    starting.settle_here(config, HEADLINE, 1, 80 * GIB)
    assert ("slower, to make room for 32,768 tokens" in caplog.text) == bool(caplog.text) == told


def test_a_containers_limit_counts_and_its_page_cache_does_not(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "CONTROL_GROUP", tmp_path)
    (tmp_path / "memory.stat").write_text("anon 100\nfile 800\nshmem 50\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert device.free_host_bytes() == 850
    (tmp_path / "memory.max").write_text("max\n")
    assert device.free_host_bytes() > 1000
