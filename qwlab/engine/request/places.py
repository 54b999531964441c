"""What probes and edits have in common: their layers, heads, positions and arrays, checked against the model."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from qwlab.checks import whole
from qwlab.errors import RequestError
from qwlab.probes import KINDS
from qwlab.spec import ModelSpec

if TYPE_CHECKING:
    import numpy

MOST_STATES = 1024  # positions of the prompt at which the recurrent state is read or written; each ends a step
FAR = 2**31  # past every position
_NAMED = {"all": slice(None), "prompt": slice(None), "reply": slice(-1, None)}

Indices = slice | tuple[int, ...]


def items_of(given: Any) -> list[Any]:
    """One thing or several, which may be in an array or a tensor."""
    given = given.tolist() if hasattr(given, "tolist") else given
    several = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    if several and iter(given) is given:
        raise RequestError("Give a list rather than an iterator, which the first request would use up.")
    if isinstance(given, range) and given[2**22 :]:
        raise RequestError(f"{given!r:.80} has too many numbers to write out.")
    return [] if given is None else list(given) if several else [given]


def floats_of(name: str, given: Any) -> "numpy.ndarray":
    """A finite fp32 copy of a number, a list, an array or a tensor on any device."""
    import numpy

    try:
        array = numpy.asarray(given.detach().cpu().float() if hasattr(given, "detach") else given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"{name} must be an array of numbers: {error}") from None
    if array.dtype.kind not in "fiu":
        raise RequestError(f"{name} must be an array of numbers; got {given!r:.80}.")
    if array.size and not -1e30 <= float(array.min()) <= float(array.max()) <= 1e30:
        raise RequestError(f"{name} has a value that is not finite.")
    return array.astype(numpy.float32, order="C")


def indices_of(name: str, given: Any, count: int) -> Indices:
    if isinstance(given, slice):
        start, stop = (at if at is None else whole(f"A {name}", at, -FAR, FAR) for at in (given.start, given.stop))
        return slice(start, stop, whole(f"The step between {name}s", 1 if given.step is None else given.step, 1))
    return tuple(whole(f"A {name}", index, -count, count - 1) for index in items_of(given))


def choose(name: str, given: Any, count: int, able: Sequence[int], who: str) -> tuple[int, ...]:
    """In order, some of the layers or heads in `able`. None and a slice pass over the others."""
    indices = indices_of(name, slice(None) if given is None else given, count)
    chosen = {*range(count)[indices]} & {*able} if isinstance(indices, slice) else {i % count for i in indices}
    if not chosen or not chosen <= {*able}:
        raise RequestError(f"{who} can take the {name}s {', '.join(map(str, able))}; got {given!r:.80}.")
    return tuple(sorted(chosen))


def layers_with(part: str | None, spec: ModelSpec) -> list[int]:
    return [layer for layer, block in enumerate(spec.blocks) if part in (None, block.mixer, block.ffn)]


def read_layers(given: Any, kind: str, spec: ModelSpec, who: str, able: Sequence[int] = ()) -> tuple[int, ...]:
    """Of those that have this kind, or of `able`."""
    part = KINDS[kind][0]
    if not (able := able or layers_with(part, spec)):
        raise RequestError(f"{who} needs {part} layers, and this model has none.")
    if isinstance(given, str):
        if not (named := [layer for layer in layers_with(given, spec) if layer in able]):
            names = {name for layer in able for name in (spec.blocks[layer].mixer, spec.blocks[layer].ffn)}
            raise RequestError(
                f"{who} can take layers by number, or as {' or '.join(sorted(names))}; got {given!r:.40}."
            )
        given = named
    layers = choose("layer", given, len(spec.blocks), able, who)
    if kind == "heads" and len({spec.blocks[layer].mixer for layer in layers}) > 1:
        raise RequestError(
            f'{who} takes one kind of layer, since their heads differ in shape. Give layers="attention" or "delta", '
            f"or some of either. The attention layers are {', '.join(map(str, layers_with('attention', spec)))}."
        )
    return layers


def part_shape(kind: str, layer: int, spec: ModelSpec) -> tuple[int, ...]:
    """Of a kind that can be written, at one position of one layer."""
    if kind == "heads" and spec.blocks[layer].mixer == "attention":
        return spec.attention.heads, spec.attention.head_dim
    if kind in ("heads", "recurrent") and (delta := spec.delta):
        return (delta.value_heads, *([delta.key_dim] if kind == "recurrent" else []), delta.value_dim)
    return (spec.hidden_size,)


def read_positions(given: Any) -> str | Indices:
    if not isinstance(given, str):
        return indices_of("position", given, FAR)
    if given not in _NAMED:
        raise RequestError(f"positions must be {', '.join(_NAMED)}, or numbers; got {given!r:.40}.")
    return given


def place(given: str | Indices, prompt: int, end: int, who: str, *, endless: bool = False) -> Sequence[int]:
    """In the order given, for a prompt of this length in a request that runs the positions before `end`.

    If `endless`, a slice goes on past `end`, so that it is the same however long the reply may be.
    """
    indices = _NAMED[given] if isinstance(given, str) else given
    positions: Sequence[int]
    if isinstance(indices, slice):
        start, stop = (max(at + prompt, 0) if at and at < 0 else at for at in (indices.start, indices.stop))
        positions = range(prompt if given == "prompt" else FAR if endless else end)[start : stop : indices.step]
        inside = bool(positions) and positions[0] < end
    else:
        positions = [at + prompt if at < 0 else at for at in indices]
        inside = bool(positions) and 0 <= min(positions) <= max(positions) < end
    if not inside:
        raise RequestError(
            f"{who}'s positions must lie from 0 to {end - 1:,}, which are all that this request runs, "
            f"or from -{prompt:,} to -1 in its prompt; got {indices!r:.80}."
        )
    return positions


def in_order(positions: Sequence[int]) -> Sequence[int]:
    return positions if isinstance(positions, range) else sorted({*positions})


def check_states(positions: Sequence[int], prompt: int, who: str) -> None:
    if (count := bisect_left(positions, prompt)) > MOST_STATES:
        raise RequestError(
            f"{who} asks for the recurrent state at {count:,} positions of the prompt, and the limit is "
            f"{MOST_STATES:,}, since each takes a step. Try positions=slice(0, None, {-(-prompt // MOST_STATES)})."
        )


def first_from(start: int, lists: Iterable[Sequence[int]]) -> int | None:
    """The first position from `start` on, in any of some ordered lists."""
    return min((each[bisect_left(each, start)] for each in lists if each[-1] >= start), default=None)
