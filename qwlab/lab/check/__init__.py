"""Does a checkpoint give sense, and does the fast path give the plain torch path's answers?

A misread file misleads both paths alike, and shows in the perplexity or in the weights. A wrong kernel shows in the
comparison.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import BudgetError, EngineError
from qwlab.lab.check.layers import PHASES, Layers, PlainPath, layers_of
from qwlab.lab.stored import MARKER
from qwlab.lab.texts import bundled_text
from qwlab.ops.quant import QuantWeight
from qwlab.report import Report

__all__ = ["Check", "run_check"]

MAX_PERPLEXITY = 40.0  # SmolLM2-135M has 8.2 on the bundled text, and 9.9 when rounded to 4 bits
# A trained matrix averages zero, and a wrong zero point moves that by whole steps. Perplexity alone can miss it where
# only some matrices are quantised.
MAX_WEIGHT_OFFSET = 0.5
# On a GPU, SmolLM2-135M's trained weights give a KL of up to 0.0013 in bfloat16 and 0.00002 in float16, and a layer's
# error of up to 0.017 and 0.0016. KL has more room, since rounding can also flip a router's picks.
MAX_KL = {"float32": 1e-5, "float16": 0.002, "bfloat16": 0.01}
MAX_LAYER_ERROR = {"float32": 1e-3, "float16": 0.007, "bfloat16": 0.05}

MIN_TOKENS, RANDOM_TOKENS, REPLY_TOKENS, SAMPLED_EXPERTS = 16, 512, 128, 4
# The estimate of KL needs tokens drawn from the model's own distribution, whatever its generation_config.json says.
_PLAIN_SAMPLING: dict[str, Any] = {
    "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0,
    "frequency_penalty": 0, "seed": 0, "ignore_eos": True, "logprobs": 0,
}  # fmt: skip


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    limit: float | None  # None: shown but not judged
    where: str = ""

    @property
    def passed(self) -> bool:
        return self.limit is None or self.value <= self.limit


@dataclass(frozen=True, repr=False)
class Check(Report):
    notes: tuple[str, ...]  # what was run, and what could not be judged
    figures: tuple[Figure, ...]
    layers: Layers
    problems: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.problems

    def headline(self) -> str:
        return "\n".join([*([f"FAILED: {problem}" for problem in self.problems] or ["PASSED."]), *self.notes])

    def records(self) -> list[dict[str, Any]]:
        return [{**vars(figure), "passed": figure.passed} for figure in self.figures]

    def shown(self) -> list[dict[str, Any]]:
        return [
            {
                "figure": f"{figure.name} {figure.where}",
                "value": f"{figure.value:.3g}",
                "limit": "none" if figure.limit is None else f"{figure.limit:g}",
                "verdict": "not judged" if figure.limit is None else "ok" if figure.passed else "FAILED",
            }
            for figure in self.figures
        ]


def run_check(
    engine: InferenceEngine, *, tokens: int | None = None, progress: Callable[[str], None] = lambda stage: None
) -> Check:
    """Check a ready engine that nothing else is using, on the bundled text or its first `tokens` tokens."""
    text, judged, notes = _choose_text(engine, tokens)
    dtype, recording = str(engine.status().dtype), PlainPath(engine)

    progress("Running the fast path")
    sequence, prefill, decode = text, None, None
    try:
        reply = engine.complete(text, max_new_tokens=min(REPLY_TOKENS, len(text) // 3), **_PLAIN_SAMPLING)
        sequence, decode = text + reply.tokens, np.array(reply.logprobs)
        prefill = engine.score(sequence)
    except EngineError:  # logits that are not finite; the layers below say where that starts
        pass

    progress("Running the plain torch path")
    try:
        with recording.record(len(sequence)):
            plain = engine.score(sequence)
    except EngineError:
        where = recording.first_not_finite() or "the head"
        advice = "Use DTYPE=bfloat16" if dtype == "float16" else "The weights are damaged or misread"
        return Check(notes, (), Layers(), (f"Even plain torch gives NaN or infinity, first in {where}. {advice}.",))

    progress("Comparing the layers")
    layers, known, limit = recording.compare(sequence), len(text) - 1, MAX_LAYER_ERROR[dtype]
    ceiling = MAX_PERPLEXITY if judged else None
    sense = Figure("perplexity, plain torch", _perplexity(plain[:known]), ceiling)
    fast = [
        Figure("perplexity, fast path", math.nan if prefill is None else _perplexity(prefill[:known]), ceiling),
        Figure("KL from plain torch, prefill", _divergence(prefill, plain), MAX_KL[dtype]),
        Figure("KL from plain torch, decode", _divergence(decode, plain[known:]), MAX_KL[dtype]),
    ]
    worst = []
    for phase in (phase for phase in PHASES if phase in layers.layers[0].errors):
        error, name = max((layer.errors[phase], layer.name) for layer in layers.layers)
        worst.append(Figure(f"worst layer error, {phase}", error, limit, f"({name})"))

    offsets = _weight_offsets(engine)
    centring = [max(offsets, key=lambda offset: offset.value)] if offsets else []
    return Check(notes, (*centring, sense, *fast, *worst), layers, _diagnose(offsets, sense, fast, layers, limit))


def _diagnose(
    offsets: list[Figure], sense: Figure, fast: list[Figure], layers: Layers, limit: float
) -> tuple[str, ...]:
    """What the figures that failed point to. `limit` is that of a layer's error."""
    problems = []
    if shifted := [offset for offset in offsets if not offset.passed]:
        problems.append(
            f"The 4-bit weights of {len(shifted)} of {len(offsets)} layers are off centre, first in "
            f"{shifted[0].where.strip('()')} by {shifted[0].value:.2f} steps. The zero points are wrong: compare "
            "checkpoint_format (gptq or gptq_v2) and sym in config.json with how the file was written."
        )
    if not sense.passed:
        problems.append(
            f"A perplexity of {sense.value:.3g} on simple English is nonsense. Plain torch gives it too, so suspect "
            "the files or how they are read: zero points, norm offsets, RoPE settings, or the tokenizer."
        )
    # Where plain torch gives nonsense, the fast path's perplexity says nothing new.
    telling = fast if sense.passed else fast[1:]
    if first := next((layer for layer in layers.layers if max(layer.errors.values()) > limit), None):
        phases = " and ".join(phase for phase, error in first.errors.items() if error > limit)
        problems.append(f"The first layer that differs from plain torch is {first}, in {phases}.")
    elif not all(figure.passed for figure in telling):
        problems.append(
            "The fast path's answers differ from plain torch's, yet no single layer does. Suspect the head, the "
            "sampler, the CUDA graphs, speculation (try SPECULATION=off), or rounding that grows through the layers."
        )
    return tuple(problems)


def _choose_text(engine: InferenceEngine, most: int | None) -> tuple[list[int], bool, tuple[str, ...]]:
    """The ids, whether their perplexity means anything, and notes for the reader."""
    status, vocabulary = engine.status(), engine.model.spec.vocab_size
    if engine.tokenizer.available:
        ids = engine.tokenizer.encode(bundled_text().strip())
    else:
        ids = random.Random(0).choices(range(vocabulary), k=RANDOM_TOKENS)
    room = status.max_sequence_length * 3 // 4 - 1
    if room < MIN_TOKENS:
        raise BudgetError(
            f"The check needs longer sequences than {status.max_sequence_length}. Raise MAX_SEQUENCE_LENGTH."
        )
    text = ids[: min(room, len(ids) if most is None else whole("tokens", most, MIN_TOKENS))]

    notes = [f"{status.model} on {status.device} in {status.dtype}, {status.kernels} ops, {len(text):,} tokens."]
    if status.kernels == "torch":
        notes.append("No Triton kernel runs here, so the fast path is plain torch too: only its cache is compared.")
    reasons = {
        f"the weights are random ({MARKER})": bool(engine.folder and (engine.folder / MARKER).exists()),
        "there is no tokenizer, so the text is random ids": not engine.tokenizer.available,
        "the text was cut short": len(text) < len(ids),
    }
    if unjudged := [reason for reason, holds in reasons.items() if holds]:
        notes.append(f"Whether the model gives sense is not judged: {'; '.join(unjudged)}.")
    return text, not unjudged, tuple(notes)


def _weight_offsets(engine: InferenceEngine) -> list[Figure]:
    """For each layer with 4-bit matrices, the furthest that the mean of one is from zero, in quantisation steps."""
    figures = []
    for name, (_, module) in layers_of(engine).items():
        matrices = [matrix for matrix in _quantised(module.weights) if (matrix.bits, matrix.coding) == (4, "int")]
        if means := [abs(m.dequantize().mean().item()) / (m.scales.abs().mean().item() or 1) for m in matrices]:
            figures.append(Figure("worst mean of 4-bit weights", max(means), MAX_WEIGHT_OFFSET, f"({name})"))
    return figures


def _quantised(weights: object) -> Iterator[QuantWeight]:
    """Each quantised matrix, and of stacked experts a sample."""
    if isinstance(weights, QuantWeight) and len(weights.shape) == 2:
        yield weights
    elif isinstance(weights, QuantWeight):
        experts = weights.shape[0]
        yield from (weights[e] for e in range(0, experts, math.ceil(experts / SAMPLED_EXPERTS)))
    elif isinstance(weights, tuple) or is_dataclass(weights):
        for item in weights if isinstance(weights, tuple) else vars(weights).values():
            yield from _quantised(item)


def _perplexity(logprobs: np.ndarray) -> float:
    return math.exp(min(-float(logprobs.mean()), 700))


def _divergence(fast: np.ndarray | None, plain: np.ndarray) -> float:
    """KL in nats a token, estimated from the tokens seen as the mean of r - 1 - log r, where r = plain / fast."""
    if fast is None:
        return math.nan
    gaps = (plain.astype(np.float64) - fast).clip(max=700)
    return float((np.expm1(gaps) - gaps).mean())
