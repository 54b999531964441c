"""What a request may ask to see or to change inside the model, and the readings that come back."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from qwlab.checks import is_list
from qwlab.errors import RequestError
from qwlab.report import Report

if TYPE_CHECKING:
    import numpy
    import pandas

Layers = int | Iterable[int] | slice | str | None  # a string names a kind of layer, such as "delta"
Positions = str | int | Iterable[int] | slice
Heads = int | Iterable[int] | slice | None

# For each kind: the part that a layer needs for it, the axes after position and layer, and what the values are.
KINDS = {
    "hidden": (None, ("dimension",), "value"),
    "routing": ("experts", ("pick",), "share"),
    "attention": ("attention", ("head", "bin"), "mass"),
    "decay": ("delta", ("head",), "decay"),
    "state": ("delta", ("head",), "norm"),
    "lens": (None, ("rank",), "logprob"),
    "logits": (None, ("column",), "logit"),
    "mixer": (None, ("dimension",), "value"),
    "ffn": (None, ("dimension",), "value"),
    "heads": (None, ("head", "dimension"), "value"),
    "router": ("experts", ("expert",), "logit"),
    "recurrent": ("delta", ("head", "key", "column"), "value"),
    "features": (None, ("rank",), "activation"),
}
WRITABLE = ("hidden", "mixer", "ffn", "heads", "recurrent")  # by `Patch` and `Ablate`
ID_NAMES = {"routing": "expert", "lens": "predicted", "logits": "predicted", "features": "feature"}


class _Default(str):
    """Told apart from the same word as an argument."""


@dataclass(frozen=True)
class Probe:
    """Record one of `KINDS`. `layers` are by default all that have it.

    `positions` are "all", "prompt", "reply" (those after which the reply's tokens were chosen), or an index, a list or
    a slice, in which -1 is the prompt's last token. The default is "all", or -1 for the large logits and recurrent.
    """

    kind: str
    layers: Layers = None
    positions: Positions = _Default("all")
    _: KW_ONLY
    name: str | None = None  # of its reading; by default the kind
    top: int = 5  # tokens that the lens keeps, or features
    bins: int | range = 64  # of attention: the most in the prompt, or their first positions; the rest is one more
    ids: int | Iterable[int] | None = None  # the only tokens whose logits are kept
    # For features. These are copied when the probe is first used, so make it once and use it for many requests.
    encoder: Any = field(default=None, repr=False, hash=False)  # [features, hidden]
    bias: Any = field(default=None, repr=False, hash=False)
    threshold: Any = field(default=None, repr=False, hash=False)  # a feature that is not above it is 0

    def __post_init__(self) -> None:
        if isinstance(self.positions, _Default):
            object.__setattr__(self, "positions", -1 if self.kind in ("logits", "recurrent") else "all")


@dataclass(frozen=True, eq=False)
class Steer:
    """Add `strength * vector` to the residual stream after each of `layers`. `positions` are as in a `Probe`."""

    layers: Layers
    vector: Any = field(repr=False)
    strength: float = 1.0
    positions: Positions = "all"


@dataclass(frozen=True, eq=False)
class Project:
    """Remove the direction of `vector` from the residual stream after each of `layers`."""

    layers: Layers
    vector: Any = field(repr=False)
    positions: Positions = "all"


@dataclass(frozen=True)
class MaskExperts:
    """In each of `layers`, route as if these experts' logits were minus infinity."""

    layers: Layers
    experts: int | Iterable[int]
    positions: Positions = "all"


@dataclass(frozen=True, eq=False)
class Patch:
    """Write a reading back where it was read. `layers` and `heads` choose a part of it.

    `positions` gives other places, one for each of the reading's.
    """

    reading: "Reading"
    layers: Layers = None
    heads: Heads = None
    positions: Positions | None = None


@dataclass(frozen=True, eq=False)
class Ablate:
    """Put `value` in the place of what a probe of this kind would read: a number, or an array such as a mean."""

    kind: str
    layers: Layers
    heads: Heads = None
    positions: Positions = "all"
    value: Any = field(default=0, repr=False)


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """One probe's result. `values` is fp32 [positions, layers, ...]; `KINDS` names the other axes."""

    kind: str
    layers: list[int]
    positions: list[int]
    tokens: list[int]  # the id at each position
    values: "numpy.ndarray"
    ids: "numpy.ndarray | None" = None  # the experts, tokens or features that the values belong to
    edges: list[int] | None = None  # attention: where each bin starts
    name: str | None = None  # its probe's
    model: str | None = None  # the checkpoint that made it; with None, any model of this shape takes it as a patch

    def __repr__(self) -> str:
        axes = zip(self.values.shape, ("position", "layer", *KINDS[self.kind][1]), strict=True)
        return f"<Reading {self.kind}: {' x '.join(f'{n:,} {axis}' + 's' * (n != 1) for n, axis in axes)}>"

    def at(self, positions: int | Iterable[int]) -> "Reading":
        """The part of it at some of its positions. -1 is its last."""
        places = {position: index for index, position in enumerate(self.positions)}
        places |= {index - len(self.positions): index for index in places.values()}
        wanted: list[Any] = list(positions) if is_list(positions) else [positions]  # type: ignore[arg-type]
        try:
            chosen = [places[position] for position in wanted]
        except (KeyError, TypeError):
            raise RequestError(
                f"The reading has the positions {self.positions!r:.80}; got {positions!r:.80}."
            ) from None
        return replace(
            self,
            positions=[self.positions[index] for index in chosen],
            tokens=[self.tokens[index] for index in chosen],
            values=self.values[chosen],
            ids=None if self.ids is None else self.ids[chosen],
        )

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
        if self.kind in ID_NAMES:
            columns[ID_NAMES[self.kind]] = others[0] if self.ids is None else self.ids.ravel()
        return pandas.DataFrame(columns | {name: self.values.ravel()})


class NotProbed(RequestError, KeyError):
    __str__ = Exception.__str__


class Readings(Report, Mapping[str, Reading]):
    """A completion's readings, each by its probe's name or else its kind."""

    def __init__(self, readings: Iterable[Reading]) -> None:
        self._readings = {reading.name or reading.kind: reading for reading in readings}

    def __getitem__(self, kind: str) -> Reading:
        if kind not in self._readings:
            raise NotProbed(f"There was no {kind!r:.40} probe. This reply has: {', '.join(self)}.")
        return self._readings[kind]

    def __iter__(self) -> Iterator[str]:
        return iter(self._readings)

    def __len__(self) -> int:
        return len(self._readings)

    def headline(self) -> str:
        return "Readings:"

    def records(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "kind": each.kind, "positions": len(each.positions), "layers": len(each.layers)}
            | {"shape": each.values.shape}
            for name, each in self.items()
        ]

    def to_frame(self) -> "pandas.DataFrame":
        """A row for each value of every reading."""
        import pandas

        frames = {(each.kind, name): each.to_frame() for name, each in self.items()}
        return pandas.concat(frames, names=["kind", "name"]).reset_index(["kind", "name"]).reset_index(drop=True)
