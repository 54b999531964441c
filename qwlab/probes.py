"""What a request may ask to see or to change inside the model, and the readings that come back."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any

from qwlab.errors import RequestError
from qwlab.report import Report

if TYPE_CHECKING:
    import numpy
    import pandas

Layers = int | Iterable[int] | slice | None

# For each kind: the part that a layer needs for it, the axes after position and layer, and what the values are.
KINDS = {
    "hidden": (None, ("dimension",), "value"),
    "routing": ("experts", ("pick",), "share"),
    "attention": ("attention", ("head", "bin"), "mass"),
    "decay": ("delta", ("head",), "decay"),
    "state": ("delta", ("head",), "norm"),
    "lens": (None, ("rank",), "logprob"),
}


@dataclass(frozen=True)
class Probe:
    """Record one of `KINDS`. `layers` are by default all that have it.

    `positions` are "all", "prompt", "reply" (those after which the reply's tokens were chosen), or an index, a list or
    a slice, in which -1 is the prompt's last token.
    """

    kind: str
    layers: Layers = None
    positions: str | int | Iterable[int] | slice = "all"
    _: KW_ONLY
    top: int = 5  # tokens that the lens keeps
    bins: int = 64  # the most that attention cuts the prompt into; the reply is one more


@dataclass(frozen=True, eq=False)
class Steer:
    """Add `strength * vector` to the residual stream after each of `layers`, at every position."""

    layers: Layers
    vector: Any = field(repr=False)
    strength: float = 1.0


@dataclass(frozen=True)
class MaskExperts:
    """In each of `layers`, route as if these experts' logits were minus infinity."""

    layers: Layers
    experts: int | Iterable[int]


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """One probe's result. `values` is fp32 [positions, layers, ...]; `KINDS` names the other axes."""

    kind: str
    layers: list[int]
    positions: list[int]
    tokens: list[int]  # the id at each position
    values: "numpy.ndarray"
    ids: "numpy.ndarray | None" = None  # the experts or tokens that the values belong to, largest first
    edges: list[int] | None = None  # attention: where each bin starts

    def __repr__(self) -> str:
        axes = zip(self.values.shape, ("position", "layer", *KINDS[self.kind][1]), strict=True)
        return f"<Reading {self.kind}: {' x '.join(f'{n:,} {axis}' + 's' * (n != 1) for n, axis in axes)}>"

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each value."""
        import numpy
        import pandas

        _, axes, name = KINDS[self.kind]
        position, layer, *others = numpy.indices(self.values.shape, numpy.int32).reshape(self.values.ndim, -1)
        picks = {
            "position": (self.positions, position),
            "token": (self.tokens, position),
            "layer": (self.layers, layer),
        }
        columns: dict[str, Any] = {key: numpy.array(labels, numpy.int32)[at] for key, (labels, at) in picks.items()}
        columns |= dict(zip(axes, others, strict=True))
        if self.edges is not None:
            columns["bin_start"] = numpy.array(self.edges)[columns["bin"]]
        if self.ids is not None:
            columns["expert" if self.kind == "routing" else "predicted"] = self.ids.ravel()
        return pandas.DataFrame(columns | {name: self.values.ravel()})


class NotProbed(RequestError, KeyError):
    __str__ = Exception.__str__


class Readings(Report, Mapping[str, Reading]):
    """A completion's readings, by kind."""

    def __init__(self, readings: Iterable[Reading]) -> None:
        self._readings = {reading.kind: reading for reading in readings}

    def __getitem__(self, kind: str) -> Reading:
        if kind not in self._readings:
            raise NotProbed(f"There was no {kind!r:.40} probe. This reply has: {', '.join(self)}.")
        return self._readings[kind]

    def __iter__(self) -> Iterator[str]:
        return iter(self._readings)

    def __len__(self) -> int:
        return len(self._readings)

    def headline(self) -> str:
        return "Readings, by kind:"

    def records(self) -> list[dict[str, Any]]:
        return [
            {"kind": kind, "positions": len(each.positions), "layers": len(each.layers), "shape": each.values.shape}
            for kind, each in self.items()
        ]

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each value of every reading."""
        import pandas

        frames = {kind: reading.to_frame() for kind, reading in self.items()}
        return pandas.concat(frames, names=["kind"]).reset_index("kind").reset_index(drop=True)
