"""The public API against transformers, and the numerical faults that other engines have shipped."""

import json
import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qwlab import Config, EngineError
from qwlab.lab.tiny import FAMILIES, Gptq, make_tiny, read_tensors, write_tensors
from qwlab.memory import choose_dtype
from tests.support.engines import (
    EXACT,
    GREEDY,
    HYBRID,
    PLAIN,
    assert_exact,
    assert_greedy,
    ids,
    loop_of,
    pretend_graphs,
    reference,
    run_exact,
    true_logprobs,
    user,
)


def test_smollm2_gives_transformers_logprobs_and_64_greedy_tokens(start, smollm2):
    messages = [user("Tell me a long story about a lighthouse.")]
    tokenizer, theirs = (
        AutoTokenizer.from_pretrained(smollm2),
        AutoModelForCausalLM.from_pretrained(smollm2, dtype="float32"),
    )
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = start(smollm2).chat(messages, max_new_tokens=64, temperature=0, logprobs=20, prompt_logprobs=True)
    assert (reply.prompt_tokens, len(reply.tokens)) == (len(prompt), 64)
    with torch.no_grad():
        truth = theirs(torch.tensor([prompt + reply.tokens])).logits[0, :-1].log_softmax(-1).numpy()
    assert reply.tokens == truth[len(prompt) - 1 :].argmax(-1).tolist()
    assert reply.text == tokenizer.decode(reply.tokens)
    wanted = truth[np.arange(len(truth)), prompt[1:] + reply.tokens]
    np.testing.assert_allclose(reply.prompt_logprobs + reply.logprobs, wanted, rtol=0, atol=1e-3)
    for line, top in zip(truth[len(prompt) - 1 :], reply.top_logprobs, strict=True):
        np.testing.assert_allclose(list(top.values()), line[list(top)], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_matches_at_every_position(start, name):
    run_exact(start(name), ids(131), 19, logprobs=64, prompt_logprobs=True)


@pytest.mark.parametrize(
    ("name", "gptq"),
    [
        ("qwen3_5_moe", Gptq()),
        ("qwen3_5_moe", Gptq(targets="all", sym=False, desc_act=True)),
        ("qwen3_moe", Gptq(bits=8, sym=False, v2=True)),
        ("qwen2", Gptq(targets="all", sym=False, group_size=-1)),
    ],
)
def test_gptq_matches_its_dequantised_weights(start, tmp_path, name, gptq):
    run_exact(start(make_tiny(tmp_path, name, gptq=gptq, shards=2)), ids(70), 8, logprobs=64, prompt_logprobs=True)


@pytest.mark.parametrize("tied", [False, True])
def test_the_rope_base_is_read_in_either_spelling_with_either_head(start, tmp_path, tied):
    rope = {"rope_type": "default", "rope_theta": 1e7}
    folder = make_tiny(tmp_path, PLAIN, tie_word_embeddings=tied, rope_parameters=rope)
    new = run_exact(start(folder), ids(200), prompt_logprobs=True)
    settings = json.loads((folder / "config.json").read_text())
    assert settings.pop("rope_parameters") == rope
    (folder / "config.json").write_text(json.dumps(settings | {"rope_theta": 1e7}))
    assert start(folder).score(ids(200)).tolist() == new.prompt_logprobs


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_scaled_rope_matches(start, tmp_path, rope):
    rope = rope | {"rope_theta": 1e4, "original_max_position_embeddings": 64}
    folder = make_tiny(tmp_path, "llama", rope_parameters=rope, max_position_embeddings=256)
    run_exact(start(folder), ids(200), prompt_logprobs=True)


def test_a_short_prompt_does_not_inherit_the_slot_of_the_last(start, overlap):
    engine = start(max_num_seqs=1, prefix_cache=False)
    assert engine.memory().devices[0].slots == 1
    for length in (50, 1, 2, 3, 4):
        run_exact(engine, ids(length, length))


def test_a_first_chunk_of_one_token_does_not_inherit_a_slot(start, overlap):
    engine = start(max_num_seqs=2, max_num_batched_tokens=32, prefix_cache=False)
    prompts = [ids(31, 1), ids(70, 2)]
    engine.batch([ids(9, 3), ids(9, 4)], max_new_tokens=2, **GREEDY)
    engine.trace.clear()
    for prompt, reply in zip(prompts, engine.batch(prompts, max_new_tokens=3, **EXACT), strict=True):
        assert_exact(engine, prompt, reply)
    assert (engine.trace.steps[0].rows, engine.trace.steps[0].prompt_tokens) == (2, 32)


@pytest.mark.parametrize("chunk", [1, 2, 3, 63, 64, 65])
def test_chunk_size_changes_nothing(start, overlap, chunk):
    engine = start(max_num_batched_tokens=chunk)
    run_exact(engine, ids(130), prompt_logprobs=True)
    assert max(step.prompt_tokens for step in engine.trace.steps) == chunk


def test_padding_writes_to_no_live_memory(start, overlap):
    """Steps are padded to the shapes of the CUDA graphs, and then run on the CPU."""
    engine = start(max_num_seqs=5, max_num_batched_tokens=64, prefix_cache=False)
    worker, cache = loop_of(engine).worker, loop_of(engine).scheduler.cache
    paused = [engine.create_sequence(ids(20, seed)) for seed in range(5)]
    for stream in [engine.generate(seq_id, 1, **GREEDY) for seq_id in paused]:
        list(stream)
    for seq_id in paused[1:4]:
        engine.free(seq_id)
    slots, pages = [entry.slot for entry in cache.parked], [page for entry in cache.parked for page in entry.pages]
    assert slots == [0, 4] and 0 in pages

    def held():
        tensors = (
            worker.pools.slots.states[:, slots],
            worker.pools.slots.rings[:, slots],
            *(pool[:, pages] for pool in worker.pools.pages),
        )
        return [tensor.view(torch.int32) for tensor in tensors]

    before, replayed = held(), pretend_graphs(engine)
    prompts = [ids(9 + seed, seed) for seed in range(3)]
    for prompt, reply in zip(prompts, engine.batch(prompts, max_new_tokens=5, **EXACT), strict=True):
        assert_exact(engine, prompt, reply)
    run_exact(engine, ids(17))
    assert any(shape.decodes == 4 for shape in replayed)
    assert any(shape.prefills and shape.tokens > 17 for shape in replayed)

    replayed.clear()
    run_exact(engine, ids(66))  # its last two tokens go on from a state
    assert [shape.tokens for shape in replayed if shape.prefills] == [64, 16]

    replayed.clear()
    prompts = [ids(9, 1), ids(9, 2), ids(47, 3)]  # the last token of the third is read while two decode
    for prompt, reply in zip(prompts, engine.batch(prompts, max_new_tokens=3, **EXACT), strict=True):
        assert_exact(engine, prompt, reply)
    assert any((step.rows, step.prompt_tokens, step.graphed) == (3, 1, True) for step in engine.trace.steps)
    assert replayed[0].decodes == 4
    assert all(map(torch.equal, before, held()))


@pytest.fixture
def nan_in_new_tensors():
    """In this mode torch fills what `empty` and its like return: pools, tables and every op's scratch."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_nan_in_free_memory_does_not_leak(start, family, nan_in_new_tensors):
    engine = start(family, num_gpu_blocks=8)
    worker = loop_of(engine).worker
    for tensor in (*worker.pools.pages, worker.pools.slots.states, worker.pools.slots.rings, worker.tables.seats.bias):
        assert tensor.isnan().all()
    run_exact(engine, ids(17), prompt_logprobs=True)
    assert run_exact(engine, ids(20), logit_bias={0: 0.0}).cached_tokens == 16


def test_activations_past_the_range_of_float16(start, copy_of):
    folder = copy_of(PLAIN)
    tensors = read_tensors(folder)
    tensors["model.layers.0.mlp.down_proj.weight"] *= 2e5
    write_tensors(folder, {name: tensor.half() for name, tensor in tensors.items()})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"dtype": "float16"}))
    for dtype in ("auto", "bfloat16"):
        assert np.isfinite(start(folder, dtype=dtype).score(ids(20))).all()
    for accelerated in (False, True):
        dtype = choose_dtype(Config(model_path=folder, env_file=False), 2**20, accelerated)
        assert torch.finfo(getattr(torch, dtype)).max > 1e30
    with pytest.raises(EngineError, match="not finite.*bfloat16"):
        start(folder, dtype="float16").complete(ids(20))


def test_nan_logits_end_one_request_and_leave_the_other(start, family, overlap):
    engine = start(family)
    engine.model.embedding[300] = math.nan
    bad, good = engine.batch([[*ids(20), 300], ids(20, 1)], max_new_tokens=6, **EXACT)
    assert (bad.finish_reason, bad.tokens) == ("abort", []) and "not finite" in bad.error
    assert_exact(engine, ids(20, 1), good)
    with pytest.raises(EngineError, match="not finite"):
        engine.score([1, 300, 2])


def test_a_nan_does_not_stay_in_the_prefix_cache(start, family, overlap):
    """The NaN spreads to the earlier tokens of its chunk, whose pages and snapshot are filed under a sound prefix."""
    engine = start(family, max_num_batched_tokens=48)
    engine.model.embedding[300] = math.nan
    for length in (40, 60):
        with pytest.raises(EngineError, match="not finite"):
            engine.complete([*ids(36, length), 300, *ids(length - 37)])
        assert [run_exact(engine, ids(36, length)).cached_tokens for _ in range(2)] == [0, 32]


def test_the_state_of_a_bfloat16_model_decays_in_small_steps(start, tmp_path):
    folder = make_tiny(tmp_path, HYBRID, num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    tensors = read_tensors(folder)
    for name, tensor in tensors.items():
        if name.endswith(("in_proj_qkv.weight", "in_proj_a.weight", "dt_bias")):
            tensor.zero_()
        elif name.endswith("A_log"):
            tensor.fill_(math.log(-math.log(0.999) / math.log(2)))
    write_tensors(folder, tensors)
    engine = start(folder, dtype="bfloat16", max_num_seqs=1, prefix_cache=False)
    stream, states = (
        engine.generate(engine.create_sequence([1]), 301, **GREEDY),
        loop_of(engine).worker.pools.slots.states,
    )
    next(stream)
    states.fill_(1.0)
    assert len(list(stream)) == 300
    assert (states - 0.999**300).abs().max() < 1e-3


def test_positions_of_a_bfloat16_model_are_not_rounded(start, tmp_path):
    engine, seen = start(make_tiny(tmp_path, PLAIN, max_position_embeddings=200_016), dtype="bfloat16"), []
    engine.model.register_forward_pre_hook(lambda module, args: seen.append(args[1].rope[200_001].double()))
    with engine.eager():
        engine.score([1, 2])
    angles = 200_001 * reference(engine.folder).config.rope_parameters["rope_theta"] ** -(
        torch.arange(32).double() / 32
    )
    assert seen[0][0, 0].item() == pytest.approx(0.599, abs=1e-3)
    assert (seen[0] - torch.stack([angles.cos(), angles.sin()])).abs().max() < 0.03


def test_the_repetition_penalty_is_that_of_transformers(start, overlap):
    engine, prompt = start(PLAIN), ids(40)
    ours = engine.complete(prompt, max_new_tokens=24, temperature=0, repetition_penalty=1.8).tokens
    theirs = reference(engine.folder).generate(torch.tensor([prompt]), max_new_tokens=24, repetition_penalty=1.8)
    assert ours == theirs[0, 40:].tolist() != engine.complete(prompt, max_new_tokens=24, temperature=0).tokens


def test_presence_and_frequency_penalties_count_the_reply_across_runs(start, overlap):
    engine, prompt = start(), ids(20)
    options = GREEDY | {"presence_penalty": 0.7, "frequency_penalty": 1.1, "logit_bias": {7: 9.0}}
    seq_id = engine.create_sequence(prompt)
    tokens = [*engine.generate(seq_id, 7, **options), *engine.generate(seq_id, 13, **options)]
    for index, line in enumerate(true_logprobs(engine.folder, prompt + tokens)[19:-1]):
        counts = np.bincount(np.array(tokens[:index], dtype=int), minlength=len(line))
        assert tokens[index] == (line + 9.0 * (np.arange(len(line)) == 7) - 0.7 * (counts > 0) - 1.1 * counts).argmax()
    assert 1 < tokens.count(7) < 20


@pytest.mark.parametrize(("width", "length_penalty"), [(1, 1.0), (3, 1.0), (4, 0.0), (4, 2.0)])
def test_beam_search_equals_that_of_transformers(start, copy_of, family, overlap, width, length_penalty):
    folder, prompt = copy_of(family), ids(29)
    second = int(true_logprobs(folder, prompt)[-1].argsort()[-2])
    ends = [258, int(true_logprobs(folder, [*prompt, second])[-1].argmax())]  # so that some beam ends early
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    engine = start(folder)
    ours = engine.beam_search(prompt, width=width, max_new_tokens=6, length_penalty=length_penalty)
    theirs = reference(folder).generate(
        torch.tensor([prompt]), num_beams=width, num_return_sequences=width, max_new_tokens=6, use_cache=False,
        eos_token_id=ends, pad_token_id=319, **({"length_penalty": length_penalty} if width > 1 else {}),
    )  # fmt: skip
    assert [beam.tokens for beam in ours] == [
        [token for token in row if token != 319] for row in theirs[:, 29:].tolist()
    ]
    assert length_penalty or ours[0].finish_reason == "stop"
    for beam in ours:
        lines = true_logprobs(folder, prompt + beam.tokens)[28:-1]
        np.testing.assert_allclose(beam.logprobs, lines[np.arange(len(lines)), beam.tokens], rtol=0, atol=1e-4)
    assert sum(step.prompt_tokens for step in engine.trace.steps) <= 29 + 5 * width  # forks recomputed nothing


def test_the_five_line_program_needs_no_tokenizer(start, tmp_path):
    engine = start(make_tiny(tmp_path, PLAIN, tokenizer=False))
    assert_greedy(engine, ids(9), list(engine.generate(engine.create_sequence(np.array(ids(9))), max_new_tokens=5)))
    assert engine.complete(torch.tensor(ids(9)), max_new_tokens=2).text == ""
