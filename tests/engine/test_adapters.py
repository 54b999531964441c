"""Adapters that peft saved, against what peft computes with them."""

import json
import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import openai
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import qwlab
from qwlab import BudgetError, Config, RequestError
from qwlab.lab.random_adapter import write_random_adapter
from qwlab.lab.synthetic.presets import PRESETS
from qwlab.lab.tiny import FAMILIES, Gptq, make_tiny, reference_model, write_tensors
from qwlab.loader.lora import WEIGHTS
from qwlab.memory import ADAPTER_BYTES, ADAPTER_GRAPH_BYTES
from tests.loader.formats.llama_cpp import FIXTURES
from tests.loader.formats.record import make_source
from tests.loader.formats.test_gguf import whole
from tests.server.helpers import client_of
from tests.support.engines import EXACT, GREEDY, MINIATURE, assert_idle, ids, loop_of, open_engine, pretend_graphs, user

EVERYTHING = r".*layers\.\d+\.(.*_proj(_\w+)?|mlp\.shared_expert_gate)"


def train(folder, base, seed=0, size=0.05, **settings):
    """An adapter's `path`, and peft's `model` with it."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": EVERYTHING} | settings)
    model = peft.get_peft_model(reference_model(base), config).eval()
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, size)
    model.save_pretrained(folder, save_embedding_layers=False)
    return SimpleNamespace(path=folder, model=model)


def logprobs(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1).numpy()


def assert_as(model, prompt, completion):
    lines = logprobs(model, prompt + completion.tokens)[len(prompt) - 1 : -1]
    assert completion.tokens == lines.argmax(-1).tolist() != []
    for line, top in zip(lines, completion.top_logprobs, strict=True):
        np.testing.assert_allclose(list(top.values()), line[list(top)], rtol=0, atol=1e-4)


def run_as(model, engine, adapter, prompt=None, new=3):
    prompt = prompt or ids(21)
    completion = engine.complete(prompt, adapter=adapter, max_new_tokens=new, **EXACT)
    assert_as(model, prompt, completion)
    return completion


def run_mixed(engine, models, new=4):
    """Each on a prompt of another length, in the same steps."""
    items = [{"prompt": ids(17 + 26 * index), "adapter": name} for index, name in enumerate(models)]
    for item, reply in zip(items, engine.batch(items, max_new_tokens=new, progress=False, **EXACT), strict=True):
        assert_as(models[item["adapter"]], item["prompt"], reply)
    assert max(step.rows for step in engine.trace.steps) >= len(models)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A base with int4 experts, and two adapters that differ in rank and in what they touch."""

    @cache
    def trained(family="qwen3_5_moe"):
        root, gptq = tmp_path_factory.mktemp(family), Gptq() if family == "qwen3_5_moe" else None
        base = make_tiny(root / "base", family, gptq=gptq)
        a = train(root / "a", base)
        b = train(root / "b", base, 1, r=7, target_modules=r".*\.(v_proj|in_proj_z|down_proj)")
        return SimpleNamespace(base=base, a=a, b=b, models={None: reference_model(base), "a": a.model, "b": b.model})

    return trained


@pytest.fixture
def start():
    engines = []

    def start(base, adapters=None, **settings):
        engines.append(engine := open_engine(base, **{"overlap": True} | settings))
        for name, adapter in (adapters or {}).items():
            engine.add_adapter(name, adapter.path)
        return engine

    yield start
    for engine in engines:
        assert_idle(engine)
        engine.close()


@pytest.fixture
def both(start, trained):
    def both(family="qwen3_5_moe", **settings):
        made = trained(family)
        return start(made.base, {"a": made.a, "b": made.b}, **settings), made

    return both


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_what_peft_gives(start, tmp_path, family):
    base = make_tiny(
        tmp_path / "base", family, **{} if "3_5" in family or "next" in family else {"num_hidden_layers": 2}
    )
    targets = r".*self_attn\.._proj" if family == "qwen3_moe" else EVERYTHING  # or peft takes the experts too
    targets = r".*attn\.(._proj|in_proj_.*|out_proj)" if family == "qwen3_next" else targets
    adapter, tokens = train(tmp_path / "a", base, target_modules=targets), ids(70)
    engine = start(base, {"a": adapter})
    run_as(adapter.model, engine, "a")
    wanted = logprobs(adapter.model, tokens)[range(69), tokens[1:]]
    np.testing.assert_allclose(engine.score(tokens, adapter="a"), wanted, rtol=0, atol=1e-4)
    assert np.abs(engine.score(tokens) - wanted).mean() > 0.05


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "lora_dropout": 0.1, "task_type": "CAUSAL_LM", "target_modules": "all-linear"},
        {"rank_pattern": {"q_proj": 19, r"1\.mlp\.up_proj": 1}, "alpha_pattern": {"^model.layers.3.*": 3, "v_proj": 5}},
        {"target_modules": ["up_proj", "out_proj"], "layers_to_transform": [0, 3], "init_lora_weights": "gaussian"},
        {"target_modules": ["up_proj", "k_proj"], "exclude_modules": ["layers.2.mlp.up_proj"]},
    ],
)
def test_the_config_is_honoured(start, trained, tmp_path, settings):
    base = trained("qwen3_5").base
    adapter = train(tmp_path, base, **settings)
    run_as(adapter.model, start(base, {"a": adapter}), "a")


def test_keys_of_the_multimodal_class_match_too(start, trained, tmp_path, caplog):
    made = trained()
    folder = shutil.copytree(made.a.path, tmp_path / "a")
    tensors = {k.replace(".layers.", ".language_model.layers."): v for k, v in load_file(folder / WEIGHTS).items()}
    tensors["base_model.model.model.visual.blocks.0.attn.qkv.lora_A.weight"] = torch.ones(4, 8)
    save_file(tensors, folder / WEIGHTS)
    engine = start(made.base, {"a": SimpleNamespace(path=folder)})
    assert run_as(made.a.model, engine, "a").logprobs != run_as(made.models[None], engine, None).logprobs
    assert "Skipping 1 vision tensors" in caplog.text


@pytest.mark.parametrize("graphs", [False, True])
def test_a_mixed_batch_on_a_gptq_base(both, graphs):
    engine, made = both()
    replayed = pretend_graphs(engine) if graphs else []
    run_mixed(engine, made.models)
    for name in ("b", None):
        run_as(made.models[name], engine, name, ids(9, 5))
    assert {shape.adapted for shape in replayed} == ({False, True} if graphs else set())
    engine.remove_adapter("a")
    engine.add_adapter("c", made.a.path)
    run_mixed(engine, {"b": made.b.model, "c": made.a.model})


def test_a_preempted_sequence_keeps_its_adapter(both):
    engine, made = both("qwen3", num_gpu_blocks=10, high_watermark=1.0)
    run_mixed(engine, made.models, new=24)
    assert engine.trace.count("preempt")


@pytest.mark.parametrize("name", ["qwen35moe", "llama"])
def test_a_gguf_base(start, tmp_path, name):
    """In these files value heads, and the rows of q and k, are in another order than the adapter's."""
    source = make_source(tmp_path / "base", name)
    matrices = {key: tensor.clone() for key, tensor in whole(FIXTURES / f"{name}.gguf").items() if tensor.ndim > 1}
    write_tensors(source, reference_model(source).state_dict() | matrices)  # as the file has rounded them
    adapter = train(tmp_path / "a", source)
    run_as(adapter.model, start(FIXTURES / f"{name}.gguf", {"a": adapter}), "a")


@pytest.mark.parametrize("kind", ["mtp", "ngram"])
def test_speculation_changes_nothing(start, tmp_path, kind):
    adapter = train(tmp_path, MINIATURE, size=0.01)
    engine = start(MINIATURE, {"a": adapter}, speculation=kind)
    pretend_graphs(engine)
    prompt = engine.tokenizer.encode("    self.name = name\n    self.size = size\n    self.name")
    items = [{"prompt": prompt, "adapter": name} for name in ("a", None)]
    replies = engine.batch(items, max_new_tokens=24, progress=False, **EXACT)
    for model, reply in zip((adapter.model, reference_model(MINIATURE)), replies, strict=True):
        assert_as(model, prompt, reply)
    assert any(step.drafts and step.new_tokens > step.rows for step in engine.trace.steps)


def test_two_ranks(both):
    engine, made = both(tensor_parallel_size=2)
    run_mixed(engine, made.models)
    engine.remove_adapter("a")
    run_as(made.b.model, engine, "b", ids(9, 5))
    assert all(device.parts["adapters"] for device in engine.memory().devices)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3"])
def test_the_cache_goes_by_an_adapters_contents(both, family):
    engine, made = both(family)
    prompt = ids(64)
    assert [run_as(model, engine, name, prompt).cached_tokens for name, model in made.models.items()] == [0, 0, 0]
    assert [run_as(model, engine, name, prompt).cached_tokens for name, model in made.models.items()] == [48] * 3
    other = train(made.base.parent / "other", made.base, 2)
    engine.add_adapter("a", other.path)
    assert run_as(other.model, engine, "a", prompt).cached_tokens == 0
    engine.add_adapter("renamed", made.a.path)
    assert run_as(made.a.model, engine, "renamed", prompt).cached_tokens == 48


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3"])
def test_a_sequence_and_its_fork_may_change_adapter(both, family):
    engine, made = both(family)

    def go_on(sequence, tokens, name, weights):
        stream = engine.generate(sequence, 20, adapter=name, **GREEDY)
        new = [next(stream) for _ in range(4)]
        engine.complete(ids(3), max_new_tokens=3, **GREEDY)  # meanwhile it runs ahead of what was taken
        stream.close()
        assert new == logprobs(made.models[weights], tokens + new)[len(tokens) - 1 : -1].argmax(-1).tolist()
        return tokens + new

    sequence = engine.create_sequence(tokens := ids(37))
    for name in ("a", "a", None, "b"):
        tokens = go_on(sequence, tokens, name, name)
    tokens += engine.generate(sequence, 8, adapter="b", **GREEDY)
    for name in ("b", None):
        go_on(engine.fork(sequence), tokens, name, name)
    engine.add_adapter("b", made.a.path)
    tokens = go_on(sequence, tokens, "b", "a")
    for name in (None, "a"):  # nothing was filed under the wrong adapter
        run_as(made.models[name], engine, name, tokens)


def test_a_session_is_resumed_only_under_its_adapter(both):
    engine, _ = both("qwen3", prefix_cache=False)
    options = {"max_new_tokens": 1, **EXACT}
    messages = [user("Hello"), {"role": "assistant", "content": "Hi"}, user("Again")]
    for name, resumed in (("a", True), ("b", False), (None, False)):
        engine.chat(messages[:1], session_id=1, adapter="a", **options)
        reply = engine.chat(messages, session_id=1, adapter=name, **options)
        assert bool(reply.cached_tokens) == resumed
        assert reply.logprobs == pytest.approx(engine.chat(messages, adapter=name, **options).logprobs, abs=1e-4)


def test_an_adapter_stays_under_its_request_while_others_come_and_go(both):
    engine, made = both()
    pretend_graphs(engine)
    stream = engine.stream(prompt := ids(20), adapter="b", max_new_tokens=30, **EXACT)
    for change in (lambda: engine.remove_adapter("b"), lambda: engine.add_adapter("b", made.a.path)):
        with pytest.raises(RequestError, match="'b' is in use by 1 unfinished request"):
            change()
        next(stream)
    engine.remove_adapter("a")
    next(stream)
    engine.add_adapter("c", made.a.path)
    list(stream)
    assert_as(made.b.model, prompt, stream.completion)
    engine.remove_adapter("b")
    assert engine.list_adapters() == ["c"]


def test_slots_names_and_reports(start, trained):
    made = trained()
    engine = start(made.base, max_adapters=1)
    before = engine.memory().total_bytes
    engine.add_adapter("a", str(made.a.path))
    with pytest.raises(BudgetError, match="MAX_ADAPTERS is 1. Remove one of 'a'"):
        engine.add_adapter("b", made.b.path)
    assert engine.status().adapters == ("a",)
    banks = [bank for part in engine.model.modules() for bank in getattr(part, "banks", {}).values()]
    assert engine.memory().total_bytes - before == banks[0].a.untyped_storage().nbytes()
    assert all(len(bank.a) % 16 == 0 and bank.b.is_contiguous() for bank in banks)
    for name in ("b", "", 1, ["a"]):
        with pytest.raises(RequestError, match="no adapter .* Loaded: 'a'"):
            engine.complete([1], adapter=name)
    for name, path in (("", made.a.path), (None, made.a.path), ("a\n", made.a.path), ("a", None)):
        with pytest.raises(RequestError, match="An adapter's (name|path)"):
            engine.add_adapter(name, path)
    engine.remove_adapter("a")
    for name in ("a", None):
        with pytest.raises(RequestError, match="no adapter"):
            engine.remove_adapter(name)
    assert (engine.memory().total_bytes, engine.list_adapters()) == (before, [])


def test_an_adapter_that_does_not_fit_leaves_the_others(both, monkeypatch):
    engine, made = both()
    worker, empty = loop_of(engine).worker, torch.empty
    held = engine.memory().devices[0].parts["adapters"]
    worker.spare_bytes = held + ADAPTER_GRAPH_BYTES
    with pytest.raises(BudgetError, match="NUM_GPU_BLOCKS.*MAX_GPU_MEMORY_GB"):
        engine.add_adapter("c", made.a.path)

    def on_a_full_card(size, *sizes, **options):
        if options.get("dtype") == torch.uint8 and size > held:
            raise torch.OutOfMemoryError
        return empty(size, *sizes, **options)

    worker.spare_bytes = None
    with monkeypatch.context() as patch, pytest.raises(BudgetError, match="another program"):
        patch.setattr(torch, "empty", on_a_full_card)
        engine.add_adapter("c", made.a.path)
    assert engine.list_adapters() == ["a", "b"]
    run_mixed(engine, made.models)


def test_the_pools_leave_room_for_adapters(tmp_path):
    def spare(slots, gib=48):
        settings = {"max_gpu_memory_gb": gib, "max_adapters": slots, "device": "cuda", "env_file": False}
        plan = qwlab.plan(Config(model_path=str(tmp_path), **settings))
        return plan.budget_bytes - plan.total_bytes

    (tmp_path / "config.json").write_text(json.dumps(PRESETS["Qwen3.5-35B-A3B-GPTQ-Int4"]))
    assert spare(0) < 2**20 > spare(4) - (4 * ADAPTER_BYTES + ADAPTER_GRAPH_BYTES) >= 0
    assert spare(4, gib=32) >= ADAPTER_BYTES + ADAPTER_GRAPH_BYTES  # where the longest sequence leaves little
    assert spare(4, gib=16) == pytest.approx(ADAPTER_BYTES + 48 * 2**20, abs=2**20)  # the rest caches experts


def test_peft_reads_a_random_adapter(start, trained, tmp_path):
    base = trained().base
    folder = write_random_adapter(tmp_path, base, rank=3)
    model = peft.PeftModel.from_pretrained(reference_model(base), folder)
    run_as(model, start(base, {"a": SimpleNamespace(path=folder)}), "a")
    assert load_file(folder / WEIGHTS).keys() == load_file(trained().a.path / WEIGHTS).keys()
    with pytest.raises(qwlab.ConfigError, match="not an empty folder"):
        write_random_adapter(folder, base)


def test_the_server_selects_an_adapter_by_its_name(both):
    engine, made = both()
    with engine.serve(port=0, model_name="base") as server, client_of(server.base_url) as client:
        assert [model.id for model in client.models.list()] == ["base", "a", "b"]
        for name, model in made.models.items():
            reply = client.completions.create(model=name or "", prompt=ids(9), max_tokens=1, temperature=0, logprobs=0)
            assert reply.model == (name or "base")
            assert reply.choices[0].logprobs.token_logprobs == pytest.approx(
                [logprobs(model, ids(9))[-1].max()], abs=1e-4
            )
        engine.remove_adapter("a")
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="a", prompt="Hi")
