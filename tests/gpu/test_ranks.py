"""What one card can show of two. Run with -s to see the figures."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from qwlab import Config, InferenceEngine
from qwlab.lab.bench.profile import milliseconds, stage_step
from qwlab.loader.metadata import read_metadata
from qwlab.report import GIB
from qwlab.step import Row, SamplingParams, Seating, Step
from qwlab.worker.device import choose_device
from qwlab.worker.load import load_worker
from qwlab.worker.ranks import comm
from qwlab.worker.ranks import group as ranks
from tests.worker.ranks.inside import reserved_bytes

from .agreement import SAMPLED, divergence

LENGTH, NEW = 200_100, 24
CASES = [(1, 1024, 1), (64, 1024, 1), (1, 200_000, 1), (1, 0, 8192), (1, 191_808, 8192)]  # rows, position, tokens


def settings(folder, **changes):
    """A small pool, so that both engines fit; and one seat, since each size of batch would be warmed up over gloo."""
    pages = (LENGTH + NEW) // 16 + 2
    sizes = {"max_sequence_length": 16 * pages, "num_gpu_blocks": pages, "max_num_seqs": 1, "prefix_cache": False}
    return Config(model_path=str(folder), speculation="off", env_file=False, **sizes | changes)


def test_two_ranks_on_one_card_agree_with_one_past_200_000_tokens(full_size):
    started, metadata = time.perf_counter(), read_metadata(full_size)

    def note(text):
        print(f"[{time.perf_counter() - started:3.0f} s] {text}", flush=True)

    metadata.tokenizer(full_size).load()  # its lazy imports must not race in the two threads below
    prompt = random.Random(0).choices(range(metadata.spec.vocab_size), k=LENGTH)
    two = InferenceEngine(settings(full_size, tensor_parallel_size=2, collectives="gloo"))
    one = InferenceEngine(settings(full_size, tensor_parallel_size=1))
    try:
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(two.initialize)
            one.initialize()
            loading.result()
        note(f"{two.status().device}, {two.status().kernels} ops")
        group = two.runtime.worker
        assert isinstance(group, ranks.RankGroup) and two.status().kernels == "triton"

        reply = two.complete(prompt[:300], max_new_tokens=NEW, seed=0, **SAMPLED)
        short, control = (divergence(one, tokens, reply) for tokens in (prompt[:300], prompt[300:600]))
        note(f"KL at 300 tokens: {short:.5f}; from another prompt: {control:.5f}. {reply.timings}")
        assert short < 0.05, "wrong already, so not worth the long run"

        reply = two.complete(prompt, max_new_tokens=NEW, seed=0, **SAMPLED)
        reported = np.array([device.total_bytes for device in two.memory().devices])
        held = np.array(group.each(reserved_bytes))
        note(f"GiB a rank: {reported / GIB} reported, {held / GIB} reserved by torch. {reply.timings}")
        long = divergence(one, prompt, reply)
        note(f"KL at {LENGTH:,} tokens: {long:.5f}")
    finally:
        two.close()
        one.close()
    assert max(short, long) < 0.005 < control
    assert reported[0] == pytest.approx(reported[1], rel=0.02) and held[0] == pytest.approx(held[1], rel=0.02)


class FirstOfTwo(comm.Nccl):
    """Holds half of the model, and makes all of its calls to a group that has nobody else in it."""

    def gather(self, lines):
        super().gather(lines[:1])
        lines[1:].zero_()


@torch.no_grad()
def time_step(worker, *case):
    step, captured = stage_step(worker, *case), []
    eager = step(worker.ops)
    graph = comm.capture(lambda: captured.append(step(worker.ops)))
    worker.pools.slots.states.zero_()
    worker.pools.slots.rings.zero_()
    worker._deferred._counts.zero_()  # or the replay would go on from the eager step
    graph.replay()
    error = float((captured[0] - eager).float().norm() / eager.float().norm())
    return milliseconds(graph), error


def test_one_ranks_half_of_a_step_is_captured_with_nccl(full_size, tmp_path, monkeypatch):
    for name, value in comm.LOOPBACK_ONLY.items():
        monkeypatch.setenv(name, value)
    config = settings(full_size, max_num_seqs=64)
    device, errors = choose_device(config), []
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    group = FirstOfTwo(tmp_path, 0, 1, device)
    group.test(captured=False)
    group.test(captured=True)
    taken = free - torch.cuda.mem_get_info(device)[0] - torch.cuda.memory_reserved(device)
    print(f"\nA one-rank NCCL group took {taken / 2**20:.0f} MiB.")
    group.ranks = 2
    worker = load_worker(config, full_size, read_metadata(full_size), device, group)
    try:
        first = Row(0, 0, [1, 2, 3], seating=Seating(SamplingParams(), 16, 0, [], []), pages=[0])
        results = [worker.collect(worker.submit(Step([row]))) for row in (first, Row(0, 3, None))]
        for case in CASES:
            ms, error = time_step(worker, *case)
            print(
                "Half of a step, {} rows after {:,} tokens, {:,} new:".format(*case), f"{ms:.3f} ms, error {error:.1g}"
            )
            errors.append(error)
    finally:
        worker.close()
        torch.distributed.destroy_process_group()
    assert all(result.graphed and len(result.rows[0].tokens) == 1 for result in results)
    assert all(error < 0.01 for error in errors)
