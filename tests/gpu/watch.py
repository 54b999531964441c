"""An engine under a limit, with its memory as the driver sees it."""

import os
import random
import threading
from contextlib import contextmanager

import pynvml
import pytest
import torch

import qwlab
from qwlab import Config, InferenceEngine
from qwlab.report import GIB
from qwlab.worker.device import release_memory

after_closing = []


def ids(length, seed):
    return random.Random(seed).choices(range(248_000), k=length)


def used_bytes():
    """This process's, or the whole card's where NVML does not know the process, as in some containers."""
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    each = {process.pid: process.usedGpuMemory for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
    return each.get(os.getpid()) or pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2).used


@contextmanager
def limited(folder, gib, launchers=1, **settings):
    """An engine whose memory is sampled from before it loads until it has closed. `launchers` threads will step it."""
    config = Config(model_path=str(folder), max_gpu_memory_gb=gib, safety_margin_gb=2.0, env_file=False, **settings)
    pynvml.nvmlInit()
    torch.zeros(1, device="cuda")  # NVML lists a process once it has a context
    release_memory()
    planned, samples, done = qwlab.plan(config).total_bytes, [], threading.Event()

    def sample():
        while not done.wait(0.01):
            samples.append(used_bytes())

    (sampler := threading.Thread(target=sample)).start()
    try:
        with InferenceEngine(config) as engine:
            print(f"\n{engine.memory()}\nSpeculation: {engine.status().speculation}")
            yield engine
    finally:
        done.set()
        sampler.join()
    after_closing.append((used_bytes(), torch.cuda.memory_reserved()))
    print(f"\nLimit {gib} GiB: peak {max(samples) / GIB:.3f}, planned {planned / GIB:.3f}, {len(samples)} samples.")
    print("After close: {:.0f} MiB, {:.0f} of them torch's.".format(*(size / 2**20 for size in after_closing[-1])))
    assert max(samples) <= (gib - 2) * GIB
    assert planned == pytest.approx(max(samples), rel=0.03)
    # Each thread has a cuBLAS handle and workspace, which last as long as the context.
    others = (launchers - 1) * 96 * 2**20
    assert after_closing[-1][1] <= 128 * 2**20 + others
    assert after_closing[-1][0] <= min(after_closing[0][0] + 64 * 2**20, GIB) + others
