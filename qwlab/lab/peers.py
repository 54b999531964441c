"""The benchmark's cases on other engines, timed in the same way and saved in the same format.

python -m qwlab.lab.peers {vllm,transformers} MODEL OUTPUT.json [CASE ...]
"""

import argparse
import importlib.util
import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from qwlab.checks import whole
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import QwlabError
from qwlab.lab import bench
from qwlab.lab.bench import Benchmark, Case
from qwlab.lab.stored import Conditions, Table
from qwlab.loader.hub import locate
from qwlab.loader.metadata import read_metadata

# From prompts and a case to when each step ended, and how many tokens each sequence had by then.
Runner = Callable[[list[list[int]], Case], list[tuple[float, list[int]]]]


def start_vllm(name: str, folder: Path, hybrid: bool) -> tuple[Runner, Benchmark]:
    """vLLM in this process with its defaults, but for no prefix cache and no text. It makes its own random weights."""
    started = time.perf_counter()
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    if not (flashinfer := bool(importlib.util.find_spec("flashinfer"))):
        print("FlashInfer is absent, so vLLM will sample without it, which may be slower.")
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # or vLLM does not start
    import vllm
    from vllm.model_executor.model_loader import weight_utils

    weight_utils.initialize_single_dummy_weight = _random_weight
    # A fixed cache, large enough that no case is preempted, lets it start on a card that is not empty.
    cache = (23 if hybrid else 30) << 30
    settings: dict[str, Any] = {"max_num_seqs": 256, "kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.2}
    settings["max_model_len"] = 252_000 if hybrid else 4096
    if hybrid:
        settings |= {"language_model_only": True, "gdn_prefill_backend": "triton", "max_num_batched_tokens": 16_384}
    quiet = {"skip_tokenizer_init": True, "enable_prefix_caching": False, "disable_log_stats": True}
    engine, ids = vllm.LLM(str(folder), load_format="dummy", **quiet, **settings).llm_engine, itertools.count()

    def run(prompts: list[list[int]], case: Case) -> list[tuple[float, list[int]]]:
        style = bench.SAMPLED if case.sampled else {"temperature": 0}
        sampling = vllm.SamplingParams(max_tokens=case.new, ignore_eos=True, detokenize=False, **style)
        for prompt in prompts:
            engine.add_request(str(next(ids)), {"prompt_token_ids": prompt}, sampling)
        lengths, steps = {}, []
        while engine.has_unfinished_requests():
            lengths.update({reply.request_id: len(reply.outputs[0].token_ids) for reply in engine.step()})
            steps.append((time.perf_counter(), list(lengths.values())))
        return steps

    setup = {"ready_s": round(time.perf_counter() - started, 2), "settings": settings, "flashinfer": flashinfer}
    conditions = Conditions.now(name, folder, torch.cuda.get_device_name(), "bfloat16", f"vLLM {vllm.__version__}")
    return run, Benchmark(replace(conditions, weights="random"), setup, [], {})


@torch.no_grad()
def _random_weight(weight: torch.Tensor, *_: object, **__: object) -> None:
    """vLLM's own are so small that all tokens would go to the same few experts. Large embeddings keep them apart."""
    if weight.is_meta:
        return
    if weight.is_floating_point():
        size = 0.001 if weight.ndim != 2 else 1.0 if len(weight) > 200_000 else 0.02
        weight.uniform_(-size, size)
    elif weight.dtype == torch.int32 and weight.ndim == 3:
        weight.random_(-(2**31), 2**31 - 1)


def start_transformers(name: str, folder: Path) -> tuple[Runner, Benchmark]:
    """`generate` on the CPU in fp32, with torch's default number of threads."""
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def run(prompts: list[list[int]], case: Case) -> list[tuple[float, list[int]]]:
        ids, steps = torch.tensor(prompts), []

        def note(so_far: torch.Tensor, scores: object) -> bool:
            steps.append((time.perf_counter(), [so_far.shape[1] - case.prompt] * len(so_far)))
            return False

        lengths = {"min_new_tokens": case.new, "max_new_tokens": case.new}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, stopping_criteria=[note], **lengths)
        return steps

    conditions = Conditions.now(name, folder, "cpu", "float32", f"transformers {transformers.__version__}")
    return run, Benchmark(conditions, {}, [], {})


def time_peer(run: Runner, case: Case, repeats: int, vocab_size: int) -> dict[str, Any]:
    runs = []
    for prompts in bench.prompts_for(case, repeats, vocab_size):
        started = time.perf_counter()
        steps = run(prompts, case)
        first, early = next((when, sum(lengths)) for when, lengths in steps if len(lengths) == case.sequences)
        runs.append(bench.figures(first - started, (sum(steps[-1][1]) - early) / (steps[-1][0] - first)))
    return bench.row_of(case, runs)


def take_turns(run: Runner, folder: Path, case: Case, repeats: int) -> Table:
    """Rows for qwlab and the peer on the CPU, whose speed drifts too much for separate runs to be compared."""
    runs: dict[str, list[dict[str, float]]] = {"qwlab": [], "transformers": []}
    config = Config(model_path=str(folder), device="cpu", dtype="float32", prefix_cache=False, env_file=False)
    with InferenceEngine(config) as engine:
        for _ in range(repeats):
            runs["qwlab"] += bench.time_case(engine, case, 1)["runs"]
            runs["transformers"] += time_peer(run, case, 1, engine.model.spec.vocab_size)["runs"]
    return [{"engine": name, **bench.row_of(case, each)} for name, each in runs.items()]


def time_cases(peer: str, model: str, names: list[str], repeats: int, output: Path) -> Benchmark:
    on_gpu = peer == "vllm"
    folder = locate(model, weights=not on_gpu)
    spec = read_metadata(folder).spec
    cases = [bench.parse_case(name) for name in names or bench.default_cases(spec, on_gpu)]
    run, result = start_vllm(model, folder, spec.delta is not None) if on_gpu else start_transformers(model, folder)
    result.setup["repeats"] = repeats
    for warm_up in ("1x1024+16", "4x300+16") if on_gpu else ("1x16+4",):
        time_peer(run, bench.parse_case(warm_up), 1, spec.vocab_size)
    for case in cases:
        rows = [time_peer(run, case, repeats, spec.vocab_size)] if on_gpu else take_turns(run, folder, case, repeats)
        result.collect(rows, output)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m qwlab.lab.peers", description="Time another engine.")
    parser.add_argument("peer", choices=["vllm", "transformers"])
    parser.add_argument("model")
    parser.add_argument("output", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    try:
        result = time_cases(args.peer, args.model, args.cases, whole("--repeats", args.repeats, 1), args.output)
        print(result)
        result.save(args.output)
    except QwlabError as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
