"""The benchmark: time to the first token and decoding speed, through the public API and timed at the caller."""

import datetime
import json
import logging
import os
import platform
import random
import re
import statistics
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy

from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError
from qwlab.lab.result_files import reading, write_whole
from qwlab.probes import Probe
from qwlab.report import GIB, Report
from qwlab.spec import ModelSpec
from qwlab.step import ROUND

VERSION = 1
LONG_PROMPT = 100_000  # a longer one takes seconds, and is run once
SAMPLED = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}  # as Qwen3.5 recommends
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
class Benchmark(Report):
    """`rows` hold every run's figures, and their medians."""

    setup: dict[str, Any]
    rows: list[dict[str, Any]]
    profiles: dict[str, list[dict[str, Any]]]
    version: int = VERSION

    @classmethod
    def load(cls, path: Path | str) -> "Benchmark":
        with reading(path, VERSION, "is not a benchmark file that can be read") as stored:
            return cls(**stored)

    def save(self, path: Path | str) -> None:
        write_whole(path, json.dumps(asdict(self), indent=1) + "\n")

    def headline(self) -> str:
        setup = self.setup
        return (
            f"{setup['model']} ({setup['weights']} weights) on {setup['device']}, {setup['dtype']}, "
            f"{setup['kernels']}." + (f" Ready in {setup['ready_s']:.1f} s." if "ready_s" in setup else "")
        )

    def records(self) -> list[dict[str, Any]]:
        names = dict.fromkeys(name for row in self.rows for name in row if name != "runs")
        return [{name: row.get(name) for name in names} for row in self.rows]

    def __repr__(self) -> str:
        tables = [repr(_Table(f"One step of {name}:", rows)) for name, rows in self.profiles.items()]
        return "\n\n".join([super().__repr__(), *tables])


@dataclass(frozen=True, repr=False)
class _Table(Report):
    title: str
    rows: list[dict[str, Any]]

    def headline(self) -> str:
        return self.title

    def records(self) -> list[dict[str, Any]]:
        return self.rows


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
    """
    chosen = [parse_case(text) for text in cases or ()]
    if repeats < 1:
        raise ConfigError(f"repeats must be 1 or more, not {repeats}.")
    output = Path(os.path.expanduser(output)) if output else None
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise ConfigError(f"Cannot write {output}: name a file in a folder that exists.")
    started, config = time.perf_counter(), config.replace(prefix_cache=False)
    config.speculation = "off" if config.speculation == "auto" else config.speculation
    import torch

    from qwlab.worker.device import choose_device

    if not config.max_num_seqs and not config.max_gpu_memory_gb and (device := choose_device(config)).type == "cuda":
        config.max_gpu_memory_gb = torch.cuda.get_device_properties(device).total_memory * 0.9 / GIB
    with InferenceEngine(config) as engine:
        if profile and len(engine.memory().devices) > 1:
            raise ConfigError("The profile times each op in this process, so it needs TENSOR_PARALLEL_SIZE=1.")
        setup = setup_of(engine, repeats, started)
        engine.runtime.drafting = "always"
        chosen = chosen or _cases_that_fit(engine)
        result = Benchmark(setup, [time_case(engine, case, repeats) for case in chosen], {})
        if output:
            result.save(output)
        if profile:
            from qwlab.lab.bench.profile import profile_cases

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
        if rounds := [step for step in engine.trace.steps if step.drafts]:
            each = sum(step.new_tokens for step in rounds) / sum(step.drafts for step in rounds) * (ROUND - 1)
            runs[-1] |= {"tokens_a_round": round(each, 2), "round_ms": round(1000 * each * case.sequences / rate, 2)}
        for id_ in ids:
            engine.free(id_)
    sequences = [[*prompt, *reply] for prompt, reply in zip(prompts, zip(*columns, strict=True), strict=True)]
    return row_of(case, runs) | _distinct_experts(engine, sequences, options.get("adapter"))


def prompts_for(case: Case, repeats: int, vocab_size: int) -> Iterator[list[list[int]]]:
    draw = random.Random(case.name)
    for _ in range(1 if case.prompt > LONG_PROMPT else repeats):
        yield [draw.choices(range(vocab_size), k=case.prompt) for _ in range(case.sequences)]


def figures(first_token_s: float, rate: float) -> dict[str, float]:
    return {"first_token_ms": round(first_token_s * 1000, 2), "decode_tokens_per_s": round(rate, 1)}


def row_of(case: Case, runs: list[dict[str, float]]) -> dict[str, Any]:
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
    from qwlab.lab.inside.runs import reading_of, run_all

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


def describe(model: str, folder: Path, repeats: int) -> dict[str, Any]:
    from qwlab.lab.synthetic import MARKER

    found = {dist.name.lower(): dist.version for dist in metadata.distributions()}
    return {
        "model": Path(model).name if Path(model).exists() else model,
        "weights": "random" if (folder / MARKER).exists() else "real",
        "repeats": repeats,
        "date": datetime.date.today().isoformat(),
        "versions": {"python": platform.python_version(), **{name: found.get(name) for name in ("torch", "triton")}},
    }


def setup_of(engine: InferenceEngine, repeats: int, started: float) -> dict[str, Any]:
    setup = {"ready_s": round(time.perf_counter() - started, 2), "quantize": engine.config.quantize}
    status, shown = engine.status(), ("device", "dtype", "kernels", "speculation", "max_num_batched_tokens")
    assert engine.folder
    return describe(status.model, engine.folder, repeats) | {name: getattr(status, name) for name in shown} | setup
