"""Each layer of the fast path against the plain torch path, on the same input.

The plain path reads a text once, and what enters and leaves each layer is kept by position. The fast path is then
handed those inputs, so it builds its own caches but inherits no error from the layers before.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qwlab.engine.engine import InferenceEngine
from qwlab.report import Report

PHASES = ("prefill", "decode", "batch")
DECODE_STEPS, BATCH_ROWS, BATCH_STEPS = 16, 12, 3
# A layer's error is this quantile over tokens. Rounding flips an expert layer's choice on near ties, for a minority
# of tokens, so there the median is taken.
QUANTILE, EXPERT_QUANTILE = 0.9, 0.5
# An error is measured against what the layer adds, plus this share of the stream, since rounding the sum is no fault.
STREAM_SHARE = 1 / 8


@dataclass(frozen=True)
class Layer:
    name: str  # its path under engine.model
    kind: str
    errors: dict[str, float]  # by phase

    def __str__(self) -> str:
        return f"{self.name} ({self.kind})"


@dataclass(frozen=True, repr=False)
class Layers(Report):
    layers: tuple[Layer, ...] = ()

    def headline(self) -> str:
        return "Relative error of each layer against plain torch, on the same input:"

    def records(self) -> list[dict[str, Any]]:
        return [{"layer": layer.name, "kind": layer.kind, **layer.errors} for layer in self.layers]

    def shown(self) -> list[dict[str, Any]]:
        return [{"layer": str(each), **{p: f"{e:.1e}" for p, e in each.errors.items()}} for each in self.layers]


def layers_of(engine: InferenceEngine) -> dict[str, tuple[str, nn.Module]]:
    """Each mixer's and feed-forward's path under `engine.model`, with its kind and its module, in order."""
    return {
        f"blocks.{index}.{part}": (getattr(kinds, part), getattr(block, part))
        for index, (block, kinds) in enumerate(zip(engine.model.blocks, engine.model.spec.blocks, strict=True))
        for part in ("mixer", "ffn")
    }


class PlainPath:
    """What the plain path's layers took and gave, on the host."""

    def __init__(self, engine: InferenceEngine) -> None:
        self._engine = engine
        self._batch: Any = None  # of the step that is running
        self._modules = layers_of(engine)
        self._streams: dict[str, Tensor] = {}  # [input or output, position, hidden]

    @contextmanager
    def record(self, length: int) -> Iterator[None]:
        """Inside, the engine is on the plain path, and is to read one sequence of up to `length` tokens."""

        def keep(name: str, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
            positions = self._batch.positions.cpu().long()
            if name not in self._streams:
                self._streams[name] = torch.zeros(2, length, output.shape[1], dtype=output.dtype)
            self._streams[name][:, positions] = torch.stack([args[0], output]).cpu()

        with self._engine.eager(kernels=False), self._hooks(None, keep):
            yield

    def first_not_finite(self) -> str | None:
        for name, stream in self._streams.items():
            if not stream[1].isfinite().all():
                return f"{name} ({self._modules[name][0]})"
        return None

    def compare(self, tokens: list[int]) -> Layers:
        """Replay the recording of `tokens`: a long prompt, decoding after it, and decoding in a batch."""
        errors: dict[tuple[str, str], list[Tensor]] = defaultdict(list)

        def recorded(name: str, device: torch.device) -> Tensor:
            return self._streams[name][:, self._batch.positions.cpu().long()].to(device)

        def feed(name: str, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            h = recorded(name, args[0].device)[0]
            return h, None if args[1] is None else h, *args[2:]

        def measure(name: str, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
            batch, (h, expected) = self._batch, recorded(name, output.device).float()
            added = expected if args[1] is None else expected - h
            scale = added.norm(dim=1) + STREAM_SHARE * expected.norm(dim=1)
            error = ((output - expected).norm(dim=1) / scale.clamp(min=1e-30)).nan_to_num(1e30, 1e30).cpu()
            live, single = batch.positions.cpu() >= 0, torch.arange(len(error)) < batch.decodes
            errors[name, decoding].append(error[live & single])
            if decoding == "decode":
                errors[name, "prefill"].append(error[live & ~single])
            return expected.to(output.dtype)  # a layer that gives NaN must not end the run

        steps = min(DECODE_STEPS, len(tokens) // 8)
        options: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
        lengths = range(2, len(tokens) // 8 + 2, len(tokens) // 8 // BATCH_ROWS or 1)[:BATCH_ROWS]
        with self._engine.eager(), self._hooks(feed, measure):
            decoding = "decode"
            self._engine.complete(tokens[: -steps - 2], max_new_tokens=steps + 1, **options)
            decoding = "batch"
            prompts = [tokens[:length] for length in lengths]
            self._engine.batch(prompts, progress=False, max_new_tokens=BATCH_STEPS + 1, **options)

        layers = []
        for name, (kind, _) in self._modules.items():
            quantile = EXPERT_QUANTILE if kind == "experts" else QUANTILE
            seen = {phase: torch.cat(errors[name, phase]) for phase in PHASES}
            layers.append(Layer(name, kind, {p: e.quantile(quantile).item() for p, e in seen.items() if len(e)}))
        return Layers(tuple(layers))

    @contextmanager
    def _hooks(self, before: Callable[..., Any] | None, after: Callable[..., Any]) -> Iterator[None]:
        def note_batch(module: nn.Module, args: tuple[Any, ...]) -> None:
            self._batch = args[1]

        with ExitStack() as stack:
            stack.enter_context(self._engine.model.register_forward_pre_hook(note_batch))
            for name, (_, module) in self._modules.items():
                if before:
                    stack.enter_context(module.register_forward_pre_hook(partial(before, name)))
                stack.enter_context(module.register_forward_hook(partial(after, name)))
            yield
