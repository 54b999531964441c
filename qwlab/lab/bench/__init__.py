"""The benchmark: time to the first token and decoding speed, through the public API and timed at the caller."""

import logging
import os
import random
import re
import statistics
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy

from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError
from qwlab.lab.bench.workloads import SAMPLED, USUAL, Workload, parse_workload
from qwlab.lab.inside.runs import reading_of, run_all
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.probes import Probe
from qwlab.progress import progress_stream
from qwlab.report import GIB
from qwlab.spec import ModelSpec
from qwlab.step import ROUND

LONG_PROMPT = 100_000  # a longer one takes seconds, and is run once
HYBRID_CASES = (
    "1x1024+256", "1x1024+256s", "1x128+16", "1x8192+128", "1x32768+128", "1x200000+128", "1x250000+128",
    "8x1024+256", "32x1024+256", "256x128+256",
)  # fmt: skip
DENSE_CASES = ("1x1024+256", "1x1024+256s", "256x16+1008")
CPU_CASES = ("1x128+64", "8x128+32")


class Case(NamedTuple):
    name: str
    sequences: int
    prompt: int
    new: int
    sampled: bool


@dataclass(frozen=True, repr=False)
class Benchmark(Stored):
    setup: dict[str, Any]  # the repeats, the seconds to start, and settings that bear on speed
    rows: Table  # for each case, the figures of every run and their medians
    profiles: dict[str, Table]

    @classmethod
    def begin(cls, engine: InferenceEngine, repeats: int, started: float) -> Self:
        """With no rows yet, for an engine that has just become ready."""
        setup = {
            "ready_s": round(time.perf_counter() - started, 2),
            "repeats": repeats,
            "quantize": engine.config.quantize,
            "max_num_batched_tokens": engine.status().max_num_batched_tokens,
        }
        return cls(Conditions.of(engine), setup, [], {})

    def collect(self, rows: Iterable[dict[str, Any]], output: Path | str | None) -> None:
        """Take each row as it is measured: show it, and save all so far."""
        for row in rows:
            self.rows.append(row)
            line = ", ".join(f"{name} {row[name]}" for name in row if name != "runs")
            print(line, file=progress_stream(), flush=True)
            self.save_so_far(output)

    def headline(self) -> str:
        return super().headline() + (f" Ready in {self.setup['ready_s']:.1f} s." if "ready_s" in self.setup else "")

    def records(self) -> Table:
        names = dict.fromkeys(name for row in self.rows for name in row if name != "runs")
        return [{name: row.get(name) for name in names} for row in self.rows]

    def __repr__(self) -> str:
        import pandas

        text = super().__repr__()
        for name, rows in self.profiles.items():
            text += f"\n\nOne step of {name}:\n{pandas.DataFrame(rows).to_string(index=False)}"
        return text


def parse_case(text: str) -> Case:
    match = re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})\+([1-9]\d{0,8})(s?)", re.sub(r"[\s,_]", "", text.lower()))
    if not match or int(match[3]) < 2:
        raise ConfigError(
            f"{text!r} is not a case. Write sequences x prompt tokens + new tokens (2 or more), such as 1x1024+256; "
            "a final s samples instead of taking the likeliest token."
        )
    return Case(match[0], int(match[1]), int(match[2]), int(match[3]), bool(match[4]))


def run_bench(
    config: Config,
    *,
    cases: list[str] | None = None,
    repeats: int = 3,
    profile: bool = False,
    output: Path | str | None = None,
) -> Benchmark:
    """Load the model with the prefix cache off, and time each case. Default cases that do not fit are left out.

    Speculation is off unless the config names a kind. Then it never backs off, so that a round can be timed.
    Each case is shown and saved as it ends. If the last save fails, the error has the benchmark as its `result`.
    """
    texts = [each for text in cases or () for each in (USUAL if text.strip().lower() == "workloads" else [text])]
    chosen = [parse_case(text) for text in texts if ":" not in text]
    workloads = [parse_workload(text) for text in texts if ":" in text]
    if repeats < 1:
        raise ConfigError(f"repeats must be 1 or more, not {repeats}.")
    output = Path(os.path.expanduser(output)) if output else None
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ConfigError(f"Cannot write {output}: name a file in a folder that exists.")
    started, config = time.perf_counter(), config.replace(prefix_cache=False)
    if config.speculation == "auto":
        config.speculation = "off"
    import torch

    from qwlab.lab.bench.profile import profile_cases, require_graphs
    from qwlab.worker.device import choose_device

    if not config.max_num_seqs and not config.max_gpu_memory_gb and (device := choose_device(config)).type == "cuda":
        config.max_gpu_memory_gb = torch.cuda.get_device_properties(device).total_memory * 0.9 / GIB
    with InferenceEngine(config) as engine:
        result = Benchmark.begin(engine, repeats, started)
        if profile:
            require_graphs(engine)
        engine.runtime.drafting = "always"
        chosen = chosen if texts else _cases_that_fit(engine)
        result.collect((time_case(engine, case, repeats) for case in chosen), output)
        result.collect((time_workload(engine, workload, repeats) for workload in workloads), output)
        if profile:
            result.profiles.update(profile_cases(engine, [(case.sequences, case.prompt) for case in chosen]))
    if output:
        result.save(output)
    return result


def time_case(engine: InferenceEngine, case: Case, repeats: int, **options: Any) -> dict[str, Any]:
    """The first token's time ends when every sequence has one, and the decoding rate is the total from then on."""
    runs: list[dict[str, float]] = []
    options |= {"ignore_eos": True, **(SAMPLED if case.sampled else {"temperature": 0})}
    for prompts in prompts_for(case, repeats, engine.model.spec.vocab_size):
        engine.trace.clear()
        started = time.perf_counter()
        ids = [engine.create_sequence(prompt) for prompt in prompts]
        streams = [engine.generate(id_, case.new, **options) for id_ in ids]
        steps = zip(*streams, strict=True)
        columns = [next(steps)]
        first, early = time.perf_counter(), sum(step.new_tokens for step in engine.trace.steps)
        columns += steps
        rate = (case.sequences * case.new - early) / (time.perf_counter() - first)
        runs.append(figures(first - started, rate))
        # While an engine backs off, its rounds differ in length and most steps are plain, so a round has no one time.
        if engine.runtime.drafting == "always" and (rounds := [step for step in engine.trace.steps if step.drafts]):
            each = sum(step.new_tokens for step in rounds) / sum(step.drafts for step in rounds) * (ROUND - 1)
            runs[-1] |= {"tokens_a_round": round(each, 2), "round_ms": round(1000 * each * case.sequences / rate, 2)}
        for id_ in ids:
            engine.free(id_)
    sequences = [[*prompt, *reply] for prompt, reply in zip(prompts, zip(*columns, strict=True), strict=True)]
    return row_of(case, runs) | _distinct_experts(engine, sequences, options.get("adapter"))


def time_workload(engine: InferenceEngine, workload: Workload, repeats: int) -> dict[str, Any]:
    runs = []
    for _ in range(1 if workload.once else repeats):
        engine.trace.clear()
        runs.append({name: round(value, 2) for name, value in workload.measure(engine, *workload.sizes).items()})
        runs[-1]["ungraphed_steps"] = sum(not step.graphed for step in engine.trace.steps)
    return row_of(workload, runs)


def prompts_for(case: Case, repeats: int, vocab_size: int) -> Iterator[list[list[int]]]:
    draw = random.Random(case.name)
    for _ in range(1 if case.prompt > LONG_PROMPT else repeats):
        yield [draw.choices(range(vocab_size), k=case.prompt) for _ in range(case.sequences)]


def figures(first_token_s: float, rate: float) -> dict[str, float]:
    return {"first_token_ms": round(first_token_s * 1000, 2), "decode_tokens_per_s": round(rate, 1)}


def row_of(case: Case | Workload, runs: list[dict[str, float]]) -> dict[str, Any]:
    medians = {name: statistics.median(run[name] for run in runs if name in run) for name in runs[0]}
    return {"case": case.name, **medians, "runs": runs}


def default_cases(spec: ModelSpec, on_gpu: bool) -> tuple[str, ...]:
    return (HYBRID_CASES if spec.delta else DENSE_CASES) if on_gpu else CPU_CASES


def _distinct_experts(engine: InferenceEngine, sequences: list[list[int]], adapter: str | None) -> dict[str, float]:
    """How many a layer takes for the sequences' last tokens. Routing that collapsed would flatter every batch."""
    if not (experts := engine.model.spec.experts):
        return {}
    if len(sequences) == 1:
        return {"experts_a_layer": float(experts.picks)}
    replies = run_all(engine, sequences, probes=Probe("routing", positions=-1), adapter=adapter)
    picks = numpy.concatenate([reading_of(reply, "routing").ids for reply in replies])
    return {"experts_a_layer": round(statistics.fmean(len(numpy.unique(each)) for each in picks.swapaxes(0, 1)), 1)}


def _cases_that_fit(engine: InferenceEngine) -> list[Case]:
    status, pool = engine.status(), engine.memory().devices[0].pages * engine.config.block_size
    cases = []
    for case in map(parse_case, default_cases(engine.model.spec, engine.runtime.worker.on_gpu)):
        length = case.prompt + case.new + 1
        if length > status.max_sequence_length or case.sequences > min(status.max_num_seqs, pool // length):
            logging.getLogger("qwlab").warning("Leaving out %s, which does not fit with these settings.", case.name)
        else:
            cases.append(case)
    return cases
