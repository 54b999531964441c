"""The figures of docs/performance.md for offloading and FP8 pages. Each case has a process, and prints a line of JSON.

python data/benchmarks/small_cards.py CHECKPOINT [CASE ...]
"""

import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

SAMPLED = {"temperature": 1, "top_k": 0, "top_p": 1, "ignore_eos": True, "logprobs": 0, "seed": 0}
LONG = {"max_sequence_length": 250_000}
MOST = 262_144  # or as many of them as the plan has room for
CASES = {
    "resident": {"max_gpu_memory_gb": 32, "max_num_seqs": 1, **LONG},
    "fp8": {"max_gpu_memory_gb": 32, "kv_cache_dtype": "fp8", "max_num_seqs": 1, **LONG},
    "24": {"max_gpu_memory_gb": 24, **LONG},
    "16": {"max_gpu_memory_gb": 16, **LONG},
    "12": {"max_gpu_memory_gb": 12},
    "12-long": {"max_gpu_memory_gb": 12, "max_sequence_length": MOST},
    "8": {"max_gpu_memory_gb": 8, "safety_margin_gb": 1},
    "8-long": {"max_gpu_memory_gb": 8, "safety_margin_gb": 1, "max_sequence_length": MOST},
    "million": {"max_gpu_memory_gb": 24, "kv_cache_dtype": "fp8", "yarn_factor": 4, "max_sequence_length": 1_001_000},
}
SCRATCH = Path(tempfile.gettempdir()) / "qwlab-small-cards"  # what one case leaves for another


def ids(length, seed):
    return random.Random(seed).choices(range(248_000), k=length)


def watch_memory(peak):
    import pynvml

    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    while True:
        each = {process.pid: process.usedGpuMemory for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
        peak[0] = max(peak[0], each.get(os.getpid(), 0))
        time.sleep(0.01)


def reply_to(engine, prompt, new, note, label):
    engine.trace.clear()
    reply = engine.complete(prompt, max_new_tokens=new, **SAMPLED)
    decodes = [step for step in engine.trace.steps if not step.prompt_tokens]
    wanted, fetched = sum(s.experts_wanted for s in decodes), sum(s.experts_fetched for s in decodes)
    note[label] = {
        "first_token_s": round(reply.timings.first_token_s, 3),
        "tokens_per_s": round(reply.timings.tokens_per_s, 1),
        "hit_rate": round(1 - fetched / wanted, 3) if wanted else None,
        "cached": reply.cached_tokens,
        "digest": hashlib.sha1(repr((reply.tokens, reply.logprobs)).encode()).hexdigest()[:8],
    }
    return reply


def divergence(engine, prompt, tokens, logprobs):
    """An estimate of KL from the distributions that these tokens were drawn from to the engine's."""
    log_ratio = engine.score(prompt + tokens)[-len(tokens) :] - np.array(logprobs)
    return round(float((np.expm1(log_ratio) - log_ratio).mean()), 6)


def measure(engine, name, note):
    longest = engine.status().max_sequence_length
    reply_to(engine, ids(1024, 0), 256, note, "1,024")
    if name == "million":
        document = ids(1_000_000, 2)
        reply_to(engine, document + ids(30, 3), 64, note, "1,000,000")
        reply_to(engine, document + ids(30, 4), 64, note, "second question")
        return
    if name == "16" and (SCRATCH / "book").exists():
        started = time.perf_counter()
        book = engine.load_cache(SCRATCH / "book")
        reused = engine.complete(book + ids(30, 6), max_new_tokens=1).cached_tokens
        note["from a file"] = {"first_token_s": round(time.perf_counter() - started, 2), "cached": reused}
        engine.clear_cache()
    prompt = ids(min(20_000, longest - 512), 1)
    reply = reply_to(engine, prompt, 512 if name == "resident" else 64, note, f"{len(prompt):,}")
    note["first 64 of that"] = hashlib.sha1(repr(reply.logprobs[:64]).encode()).hexdigest()[:8]
    if longest >= 250_000:
        reply_to(engine, ids(200_000, 2), 128, note, "200,000")
    if name not in ("resident", "fp8"):
        reply_to(engine, ids(min(249_000, longest - 64), 5), 64, note, "longest")
    if name == "resident":
        started = time.perf_counter()
        engine.save_cache(ids(200_000, 2), SCRATCH / "book")
        note["save_s"] = round(time.perf_counter() - started, 1)
        (SCRATCH / "reply.json").write_text(json.dumps([prompt, reply.tokens, reply.logprobs]))
    if name in ("resident", "fp8") and (SCRATCH / "reply.json").exists():
        note["KL from 16-bit decoding"] = divergence(engine, *json.loads((SCRATCH / "reply.json").read_text()))


def run_case(folder, name):
    from qwlab import Config, InferenceEngine, plan

    config = Config(model_path=folder, env_file=False, speculation="off", **CASES[name])
    if config.max_sequence_length == MOST:
        config.max_sequence_length = plan(config).longest_possible
    peak, note = [0], {"case": name}
    threading.Thread(target=watch_memory, args=(peak,), daemon=True).start()
    try:
        with InferenceEngine(config) as engine:
            made = engine.runtime.plan
            note |= {"length": made.max_sequence_length, "could_hold": made.longest_possible}
            note |= {"planned_gib": round(made.total_bytes / 2**30, 2), "expert_share": round(made.expert_share, 3)}
            measure(engine, name, note)
    finally:
        print(json.dumps(note | {"peak_gib": round(peak[0] / 2**30, 2)}), flush=True)


if __name__ == "__main__":
    SCRATCH.mkdir(exist_ok=True)
    folder, *names = sys.argv[1:]
    if len(names) == 1:
        run_case(folder, names[0])
    else:
        for name in names or CASES:
            done = subprocess.run([sys.executable, __file__, folder, name], stderr=subprocess.PIPE, text=True)
            if done.returncode:
                print(done.stderr[-1200:], flush=True)
