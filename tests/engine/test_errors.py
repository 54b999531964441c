"""Bad input gets an error that names its cause, and the engine goes on working."""

import json
import math

import numpy as np
import pytest

from qwlab import BudgetError, CheckpointError, Config, ConfigError, EngineError, InferenceEngine, RequestError
from qwlab.lab.tiny import make_tiny, read_tensors, write_tensors
from tests.support.engines import EXACT, GREEDY, PLAIN, VOCAB, assert_exact, assert_greedy, ids, run_exact, user

BAD_OPTIONS = {
    "temperature": [-1, math.nan, "hot", True],
    "top_p": [1.5],
    "top_k": [2.5, -2],
    "max_new_tokens": [-1, "9"],
    "seed": [0.5],
    "logprobs": [65],
    "logit_bias": [[1], {VOCAB: 1.0}, {1: math.nan}],
    "stop": ["", [3]],
    "stop_token_ids": [[-1], 5],
    "ignore_eos": ["no"],
    "tools": [[{"name": "f"}]],
    "session_id": ["s"],
}


def test_bad_calls_leave_a_running_sequence_alone(start, overlap):
    engine = start()
    seq_id, freed = engine.create_sequence(ids(20)), engine.create_sequence([1])
    engine.free(freed)
    stream = engine.generate(seq_id, 8, **GREEDY)
    first = next(stream)
    for cause, call, *arguments in [
        *(("empty", call, []) for call in (engine.create_sequence, engine.complete, engine.score, engine.stream)),
        ("empty", engine.complete, ""),
        (f"id {VOCAB}, outside the vocabulary", engine.create_sequence, [1, VOCAB]),
        ("id -1, outside the vocabulary", engine.extend, seq_id, [-1]),
        ("tokenizer.encode", engine.create_sequence, "text"),
        ("flat list", engine.create_sequence, np.ones((1, 3), int)),
        ("flat list", engine.complete, [1.0]),
        ("not NoneType", engine.complete, None),
        ("Use chat", engine.complete, [user("Hi")]),
        ("messages must be a list", engine.chat, "Hi"),
        *(
            ("Unknown sequence", call, bad)
            for call in (engine.generate, engine.fork, engine.free)
            for bad in (freed, 99)
        ),
        ("Unknown sequence", engine.extend, [seq_id], [1]),
        ("max_new_tokens", engine.generate, seq_id, -1),
        ("list of prompts", engine.batch, "one"),
        ("Item 0.*empty", engine.batch, [[]]),
        ("width", engine.beam_search, [1], 0),
    ]:
        with pytest.raises(RequestError, match=cause):
            call(*arguments)
    for name, values in BAD_OPTIONS.items():
        for value in values:
            with pytest.raises(RequestError, match=name):
                engine.complete([1], **{name: value})
    with pytest.raises(RequestError, match="did you mean max_new_tokens"):
        engine.complete([1], max_tokens=3)
    with pytest.raises(BudgetError, match="2,048 positions"):
        engine.extend(seq_id, ids(2040))
    assert_greedy(engine, ids(20), [first, *stream])
    assert stream.finish_reason == "length"


def test_a_bad_item_does_not_stop_its_batch(start, caplog):
    engine = start(max_sequence_length=32)
    empty, good, long = engine.batch([[], ids(9), ids(40)], max_new_tokens=3, **EXACT)
    assert (empty.finish_reason, long.finish_reason) == ("abort", "abort")
    assert "empty" in empty.error and "40 tokens" in long.error and "Raise MAX_SEQUENCE_LENGTH" in long.error
    assert "Skipping 2 of 3" in caplog.text
    assert_exact(engine, ids(9), good)


def test_use_before_initialize_and_after_close(tiny):
    engine = InferenceEngine(Config(model_path=tiny(PLAIN), device="cpu", env_file=False))

    def assert_refuses(cause):
        for call in (engine.create_sequence, engine.complete, engine.score, engine.batch, engine.generate, engine.free):
            with pytest.raises(EngineError, match=cause):
                call([1])

    assert_refuses("not ready. Call initialize")
    with engine:
        seq_id = engine.create_sequence(ids(9))
        stream = engine.generate(seq_id, 9, **GREEDY)
        next(stream)
    assert_refuses("is closed")
    with pytest.raises(EngineError, match="closed during"):
        list(stream)
    engine.close()
    with engine:
        run_exact(engine, ids(9))
        with pytest.raises(RequestError, match="Unknown sequence"):
            engine.fork(seq_id)
    with pytest.raises(ConfigError, match="Expected a Config"):
        InferenceEngine("a/model")


@pytest.mark.parametrize("fault", ["missing", "cut", "architecture", "unread"])
def test_a_load_that_fails_names_the_cause_and_can_be_tried_again(tmp_path, fault):
    folder = make_tiny(tmp_path, PLAIN, shards=2)
    saved, shard = {path: path.read_bytes() for path in folder.iterdir()}, folder / "model-00002-of-00002.safetensors"
    if fault == "missing":
        shard.unlink()
    elif fault == "cut":
        shard.write_bytes(saved[shard][:-100])
    elif fault == "architecture":
        unknown = {"model_type": "mamba9", "architectures": ["Mamba9ForCausalLM"]}
        (folder / "config.json").write_text(json.dumps(json.loads(saved[folder / "config.json"]) | unknown))
    else:
        tensors = read_tensors(folder)
        write_tensors(folder, tensors | {"model.extra.weight": tensors["model.norm.weight"].clone()}, 2)
    engine = InferenceEngine(Config(model_path=folder, device="cpu", env_file=False))
    with pytest.raises(CheckpointError, match={"architecture": "(?i)mamba9", "unread": "extra"}.get(fault, shard.name)):
        engine.initialize()
    for path, content in saved.items():
        path.write_bytes(content)
    with engine:
        run_exact(engine, ids(9))
