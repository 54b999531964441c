"""An answer from a saved cache is a cold run's, and a file that does not belong is refused by name."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from qwlab import BudgetError, RequestError
from qwlab.lab.random_adapter import write_random_adapter
from qwlab.lab.tiny import make_tiny
from qwlab.loader.files import INDEX
from tests.support.engines import (
    EXACT,
    GREEDY,
    HYBRID,
    MINIATURE,
    PLAIN,
    assert_greedy,
    ids,
    planning_for_a_gpu,
    run_exact,
    user,
)
from tests.support.paths import FIXTURES

BOOK = ids(300)


@pytest.fixture
def path(tmp_path):
    (folder := tmp_path / "caches").mkdir()
    return folder / "book.safetensors"


@pytest.mark.parametrize(("size", "cached"), [(16, 288), (1, 288), (64, 256), (256, 256)])
def test_another_engine_answers_as_transformers_does_with_any_page_size(start, family, path, size, cached):
    start(family).save_cache(BOOK, path)
    engine = start(family, block_size=size)
    assert engine.load_cache(path) == BOOK and not engine.trace.count("step")
    assert run_exact(engine, BOOK + ids(9, 1)).cached_tokens == cached


def test_the_number_of_ranks_does_not_matter(start, path):
    one, two = start(), start(tensor_parallel_size=2)
    for saver, loader in ((one, two), (two, one)):
        saver.clear_cache()
        saver.save_cache(BOOK, path)
        loader.clear_cache()
        loader.load_cache(path)
        assert run_exact(loader, BOOK + ids(9, 1)).cached_tokens == 288


def test_a_chat_keeps_the_state_before_its_last_message_even_with_one_snapshot(start, path):
    book = {"role": "system", "content": "A long book. " * 30}
    start(max_snapshots=1).save_cache([book, user("Who wrote it, and when, and where, and why?")], path)
    engine = start(max_snapshots=1, max_num_seqs=1)
    engine.load_cache(path)
    prompt = engine.tokenizer.apply_chat_template([book, user("Is it good?")])
    assert run_exact(engine, prompt).cached_tokens >= len(book["content"]) - 16


def test_what_is_cached_is_not_read_again(start, family, path):
    engine = start(family)
    engine.save_cache(BOOK, path)
    assert sum(step.prompt_tokens for step in engine.trace.steps) <= len(BOOK) + 16
    engine.clear_cache()
    engine.load_cache(path)
    engine.load_cache(path)
    engine.trace.clear()
    before = path.read_bytes()
    engine.save_cache(BOOK, path)
    assert not engine.trace.count("step") and path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_prompt_shorter_than_a_page_and_a_call_from_a_thread(start, family, path):
    engine = start(family)
    with ThreadPoolExecutor(1) as pool:
        for prompt in ([5], BOOK):
            pool.submit(engine.save_cache, prompt, path).result()
            assert pool.submit(engine.load_cache, str(path)).result() == prompt


@pytest.mark.parametrize(("first", "second"), [("mtp", "off"), ("off", "mtp")])
def test_fp8_pages_with_and_without_the_draft_head(start, path, first, second):
    saver, loader = (start(MINIATURE, speculation=kind, kv_cache_dtype="fp8") for kind in (first, second))
    saver.save_cache(BOOK, path)
    loader.load_cache(path)
    got, wanted = (engine.complete(BOOK + ids(5, 1), max_new_tokens=6, **GREEDY) for engine in (loader, saver))
    assert got.tokens == wanted.tokens and got.cached_tokens == 288


def test_under_batch_invariance_the_file_gives_a_cold_runs_bits(start, family, path):
    start(family, batch_invariant=True).save_cache(BOOK, path)
    engine = start(family, batch_invariant=True)
    cold = run_exact(engine, BOOK + ids(9, 1))
    engine.clear_cache()
    engine.load_cache(path)
    warm = run_exact(engine, BOOK + ids(9, 1))
    assert (warm.cached_tokens, warm.top_logprobs) == (256, cold.top_logprobs)


def test_loading_disturbs_neither_a_fork_that_is_due_nor_deferred_updates(start, path):
    start().save_cache(BOOK, path)
    engine = start(max_num_seqs=1, max_snapshots=2)
    parent = engine.create_sequence(ids(20, 3))
    tokens = list(engine.generate(parent, 3, **GREEDY))
    child = engine.fork(parent)
    engine.free(parent)
    engine.load_cache(path)
    assert_greedy(engine, ids(20, 3) + tokens, list(engine.generate(child, 3, **GREEDY)))

    with planning_for_a_gpu():
        engine = start(max_num_seqs=32, max_sequence_length=512)
    assert engine.runtime.plan.defers
    engine.batch([ids(3, seed) for seed in range(16)], max_new_tokens=4, progress=False, **GREEDY)
    engine.load_cache(path)
    assert run_exact(engine, BOOK + ids(9, 1)).cached_tokens == 288


def test_an_adapters_cache_serves_only_that_adapter(start, tiny, path, tmp_path):
    saver, loader, adapter = start(), start(), write_random_adapter(tmp_path / "adapter", tiny(HYBRID))
    saver.add_adapter("poet", adapter)
    saver.save_cache(BOOK, path, adapter="poet")
    with pytest.raises(RequestError, match="adapter 'poet'"):
        loader.load_cache(path)
    loader.add_adapter("renamed", adapter)
    loader.load_cache(path)
    got = loader.complete(BOOK, adapter="renamed", max_new_tokens=3, **EXACT)
    assert got.cached_tokens == 288 and run_exact(loader, BOOK).cached_tokens == 0
    saver.clear_cache()
    assert got.logprobs == pytest.approx(
        saver.complete(BOOK, adapter="poet", max_new_tokens=3, **EXACT).logprobs, abs=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": PLAIN}, "another model"),
        ({"model": "retrained"}, "another model"),
        ({"dtype": "bfloat16"}, "DTYPE=float32"),
        ({"kv_cache_dtype": "fp8"}, "KV_CACHE_DTYPE=auto"),
        ({"quantize": "int8"}, "QUANTIZE=none"),
        ({"yarn_factor": 2}, "YARN_FACTOR"),
        ({"batch_invariant": True}, "BATCH_INVARIANT=off"),
        ({"num_gpu_blocks": 8}, "too large"),
    ],
)
def test_a_file_from_elsewhere_is_refused(start, path, tmp_path, settings, message):
    start().save_cache(BOOK, path)
    if settings.get("model") == "retrained":
        settings = {"model": make_tiny(tmp_path / "other", HYBRID, seed=1)}
    engine = start(**settings)
    with pytest.raises((RequestError, BudgetError), match=f"book.safetensors .*{message}"):
        engine.load_cache(path)
    assert engine.complete(BOOK[:40], max_new_tokens=1).cached_tokens == 0


def test_every_part_of_a_split_gguf_file_identifies_it(start, path, tmp_path):
    first, second = (shutil.copy(part, tmp_path) for part in sorted(FIXTURES.glob("llama_cpp/split-*.gguf")))
    start(tmp_path / first).save_cache(BOOK[:40], path)
    assert start(tmp_path / second).load_cache(path) == BOOK[:40]
    with open(second, "r+b") as file:
        file.seek(-1024, os.SEEK_END)
        file.write(bytes(512))
    with pytest.raises(RequestError, match="other weights"):
        start(tmp_path / first).load_cache(path)


def test_the_files_that_were_loaded_identify_a_folder_wherever_they_lie(start, path, tmp_path):
    folders = [make_tiny(tmp_path / str(seed), PLAIN, seed=seed, shards=2) for seed in range(2)]
    start(folders[0]).save_cache(BOOK, path)
    for folder in folders:
        (folder / "weights").mkdir()
        for shard in list(folder.glob("*.safetensors")):
            shard.rename(folder / "weights" / shard.name)
        (folder / INDEX).write_text((folder / INDEX).read_text().replace('"model-0', '"weights/model-0'))
    shutil.copy(path, folders[0])  # a cache that is kept beside its model is no part of it
    assert start(folders[0]).load_cache(path) == BOOK
    with pytest.raises(RequestError, match="other weights"):
        start(folders[1]).load_cache(path)


@pytest.mark.parametrize("change", [{"num_experts_per_tok": 1}, {"norm_topk_prob": None}])
def test_a_file_from_another_routing_is_refused(start, copy_of, path, change):
    start(folder := copy_of("qwen3_moe")).save_cache(BOOK[:40], path)
    config = json.loads((folder / "config.json").read_text())
    change = {name: not config[name] if value is None else value for name, value in change.items()}
    (folder / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(RequestError, match="another config.json"):
        start(folder).load_cache(path)


def test_a_damaged_file_is_refused(start, tiny, path):
    engine = start()
    engine.save_cache(BOOK, path)
    whole, tensors = path.read_bytes(), {name: t.clone() for name, t in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    engine.clear_cache()
    for damage, message in [
        (lambda: path.write_bytes(whole[:-1]), "cut off"),
        (lambda: path.write_bytes(b""), "cut off"),
        (lambda: save_file(tensors, path), "not written by save_cache"),
        (lambda: save_file(tensors, path, metadata | {"version": "2"}), "version '2'"),
        (lambda: save_file(tensors, path, metadata | {"contents": "[]"}), "damaged"),
        (lambda: save_file(tensors | {"keys.0": tensors["keys.0"][:5]}, path, metadata), "damaged"),
        (path.unlink, "no file"),
    ]:
        damage()
        with pytest.raises(RequestError, match=message) as refusal:
            engine.load_cache(path)
        assert str(path) in str(refusal.value)
    assert run_exact(engine, BOOK).cached_tokens == 0


def test_a_file_is_written_whole_or_not_at_all(start, copy_of, path, monkeypatch):
    engine = start(folder := copy_of())
    engine.save_cache(BOOK, path)
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    for target, message in [
        (path, "No space left"),
        (path.parent, "not a file"),
        (path.parent / "absent" / "a", "Cannot write"),
        (folder / "model.safetensors", "is no saved cache"),
        (None, "a file's name"),
    ]:
        with pytest.raises(RequestError, match=message):
            engine.save_cache(ids(100, 1), target)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_hooks_edits_and_edited_weights_are_refused(start, path):
    engine = start()
    engine.save_cache(BOOK, path)
    with pytest.raises(RequestError, match="takes no steer"):
        engine.save_cache(BOOK, path, steer=[])
    with engine.eager(), pytest.raises(RequestError, match="hooks"):
        engine.save_cache(BOOK, path)
    engine.model.embedding.mul_(2)
    with pytest.raises(RequestError, match="edited weights"):
        engine.load_cache(path)
