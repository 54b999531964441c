"""The long-context profiler: how long a prefill takes, by chunk, by kind of layer and by op.

Each length runs once as an ordinary request. The longest then runs again with a clock around every op. The engine
stays usable, but other requests at the same time would be counted in.
"""

import json
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.trace import StepRecord
from qwlab.errors import RequestError
from qwlab.lab.bench.costs import Limits
from qwlab.lab.context.op_clock import time_ops
from qwlab.lab.context.timeline import trace_events
from qwlab.lab.stored import Conditions, Stored, Table

__all__ = ["ContextProfile", "profile_context"]

NEW_TOKENS = 32
QUESTION_TOKENS = 16  # at the end of a prompt, changed for the run that reuses the rest
SALT_TOKENS = 4  # at the start of a text, drawn at random so that no run finds it in the prefix cache
SHORTEST = 2 * QUESTION_TOKENS

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True, repr=False)
class ContextProfile(Stored):
    """An op's `limit_ms` is what its bytes or its arithmetic, whichever takes longer, need at the two rates here."""

    bytes_per_s: float
    flops: float
    lengths: Table
    chunks: Table  # length, context (after the chunk), tokens, ms
    ops: Table  # of the longest prompt: context, tokens, layer, op, calls, ms, limit_ms
    prompt: str = "random tokens"

    def headline(self) -> str:
        return f"{self.conditions.line}.\nPrompts: {self.prompt}."

    def by_op(self) -> Any:
        """A DataFrame of each op's total over the longest prompt, the slowest first."""
        totals = self._ops_frame().groupby(["layer", "op"])[["calls", "ms", "limit_ms"]].sum()
        totals["% of time"], totals["% of limit"] = 100 * totals.ms / totals.ms.sum(), 100 * totals.limit_ms / totals.ms
        return totals.sort_values("ms", ascending=False)

    def by_layer(self) -> Any:
        """A DataFrame of milliseconds per 1,000 tokens, by context: a column for each kind of layer, and "limit"."""
        ops = self._ops_frame()
        ops[["ms", "limit_ms"]] = ops[["ms", "limit_ms"]].mul(1000 / ops.tokens, axis=0)
        layers = ops.pivot_table("ms", "context", "layer", "sum", fill_value=0)
        return layers.assign(limit=ops.groupby("context").limit_ms.sum())

    def trace_json(self) -> str:
        return json.dumps({"traceEvents": trace_events(self.conditions.line, self.chunks, self.ops)})

    def save_trace(self, path: Path | str) -> None:
        """The steps and the ops as a timeline, for Perfetto."""
        self._write(path, self.trace_json())

    def _ops_frame(self) -> Any:
        import pandas

        if not self.ops:
            raise RequestError(
                "This profile has no times by op. They need ops=True, TENSOR_PARALLEL_SIZE=1, WORKER_PROCESS=off and a "
                "run to its end."
            )
        return pandas.DataFrame(self.ops)


def profile_context(
    engine: InferenceEngine,
    lengths: Iterable[int],
    *,
    text: str | None = None,
    name: str | None = None,
    ops: bool | None = None,
    progress: Progress | None = None,
) -> ContextProfile:
    """Time a prompt of each length: random ids, or the start of `text`, which the profile records by its `name`.

    `progress(stage, tokens read, length)` is called after each step. Ops can be timed only if the model is in this
    process, and by default then are. An interrupt or an error carries what was finished as its `profile`.
    """
    ids = None if text is None else text_ids(engine, text)
    lengths = check_lengths(engine, lengths, len(ids) if ids else None)
    tell = progress or (lambda *_: None)
    ops = isinstance(engine.model, nn.Module) if ops is None else ops
    limits = Limits.of(engine) if ops else Limits(0.0, 0.0)
    profile = ContextProfile(Conditions.of(engine), *limits, [], [], [], (name or "a text") if ids else "random tokens")
    draw = partial(random.Random().choices, range(engine.model.spec.vocab_size))

    def unseen_prompt(length: int) -> list[int]:
        return draw(k=SALT_TOKENS) + ids[SALT_TOKENS:length] if ids else draw(k=length)

    try:
        _run(engine, draw(k=QUESTION_TOKENS), 2, partial(tell, "Warming up"))
        for length in lengths:
            prompt = unseen_prompt(length)
            first, decode, chunks = _run(engine, prompt, NEW_TOKENS, partial(tell, f"Reading {length:,} tokens"))
            prompt[-QUESTION_TOKENS:] = draw(k=QUESTION_TOKENS)
            again, _, rest = _run(engine, prompt, 1, partial(tell, f"Reusing {length:,} tokens"))
            profile.chunks.extend(
                {"length": length, "context": step.context, "tokens": step.prompt_tokens, "ms": step.step_ms}
                for step in chunks
            )
            profile.lengths.append(
                {
                    "length": length,
                    "first_token_s": first,
                    "prefill_tokens_per_s": length / first,
                    "decode_tokens_per_s": (NEW_TOKENS - 1) / decode,
                    "reused_tokens": length - sum(step.prompt_tokens for step in rest),
                    "reused_first_token_s": again,
                }
            )
        if ops:
            stage = partial(tell, f"Timing each op at {lengths[-1]:,} tokens")
            profile.ops.extend(time_ops(engine, limits, lambda: _run(engine, unseen_prompt(lengths[-1]), 1, stage)))
    except (KeyboardInterrupt, Exception) as error:
        vars(error)["profile"] = profile
        raise
    return profile


def text_ids(engine: InferenceEngine, text: str) -> list[int]:
    if len(ids := engine.tokenizer.encode(text)) < SHORTEST:
        raise RequestError(f"The text has {len(ids)} tokens, and a profile needs {SHORTEST} or more.")
    return ids


def check_lengths(engine: InferenceEngine, lengths: Iterable[int], text_tokens: int | None = None) -> list[int]:
    if isinstance(lengths, str) or not isinstance(lengths, Iterable) or not (lengths := list(lengths)):
        raise RequestError("Give a list of prompt lengths, such as [8_192, 200_000].")
    lengths = sorted({whole("A length", length, SHORTEST) for length in lengths})
    if text_tokens is not None and lengths[-1] > text_tokens:
        raise RequestError(f"A length is {lengths[-1]:,}, but the text has only {text_tokens:,} tokens.")
    engine.runtime.parser.check_length(lengths[-1], NEW_TOKENS)
    return lengths


def _run(
    engine: InferenceEngine, prompt: list[int], new: int, progress: Callable[[int, int], None]
) -> tuple[float, float, list[StepRecord]]:
    """Seconds to the first token and from there to the last, and the prefill steps."""
    started, times = time.perf_counter(), []
    seq_id, runtime = engine.create_sequence(prompt), engine.runtime
    # A reply to random ids tends to loop, so drafts would flatter the decoding rate.
    usual, runtime.drafting = runtime.drafting, "never"
    try:
        stream = engine.generate(seq_id, new, temperature=0, ignore_eos=True)
        stream.on_prompt = progress
        for _ in stream:
            times.append(time.perf_counter())
            progress(len(prompt), len(prompt))
    finally:
        runtime.drafting = usual
        engine.free(seq_id)
    since = started - engine.trace.started
    chunks = [step for step in list(engine.trace.steps) if step.time_s > since and step.prompt_tokens]
    return times[0] - started, times[-1] - times[0], chunks
