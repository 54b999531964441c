"""The options `probes` and `steer`: checked against the model, and placed on a prompt."""

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from qwlab.cache.key import digest_of
from qwlab.checks import is_list, real, whole
from qwlab.engine.reply.recorder import shape_of
from qwlab.errors import RequestError
from qwlab.probes import KINDS, MaskExperts, Probe, Steer
from qwlab.report import GIB
from qwlab.spec import ModelSpec
from qwlab.step import MAX_TOP_LOGPROBS, Edit, ProbePositions, ProbeSpec

MOST_BYTES = GIB  # of one request's readings
MOST_BINS = 1024
MOST_STATES = 1024  # positions of the prompt for a state probe, each of which ends a step
_NAMED = {"all": slice(None), "prompt": slice(None), "reply": slice(-1, None)}


def read_probes(given: Any, spec: ModelSpec) -> tuple[Probe, ...]:
    """With layers as a tuple, and positions as a name, a slice or a tuple."""
    probes: dict[str, Probe] = {}
    for item in _items(given):
        probe = Probe(item) if isinstance(item, str) else item
        if not isinstance(probe, Probe):
            raise RequestError(f"probes takes Probe objects or the names of kinds; got {item!r:.80}.")
        if not isinstance(probe.kind, str) or probe.kind not in KINDS:
            raise RequestError(f"{probe.kind!r:.40} is not a kind of probe; the kinds are {', '.join(KINDS)}.")
        if probe.kind in probes:
            raise RequestError(f"There are two {probe.kind} probes. Give one, with all the layers and positions.")
        positions = probe.positions
        if isinstance(positions, str) and positions not in _NAMED:
            raise RequestError(f"positions must be {', '.join(_NAMED)}, or numbers; got {positions!r:.40}.")
        probes[probe.kind] = replace(
            probe,
            layers=_layers(probe.layers, KINDS[probe.kind][0], spec, f"The {probe.kind} probe"),
            positions=positions if isinstance(positions, str) else _indices("position", positions, spec.max_positions),
            top=whole("top", probe.top, 1, min(MAX_TOP_LOGPROBS, spec.vocab_size)),
            bins=whole("bins", probe.bins, 1, MOST_BINS),
        )
    return tuple(probes.values())


def place_probes(probes: tuple[Probe, ...], prompt: int, limit: int, spec: ModelSpec) -> ProbePositions:
    """For a prompt of this length, in a sequence that may reach `limit`. A reply's last token is never run."""
    probed, size = {}, 0
    for probe in probes:
        assert isinstance(probe.layers, tuple)
        what, positions = ProbeSpec(probe.kind, probe.layers), _positions(probe, prompt, max(limit - 1, prompt))
        if probe.kind == "lens":
            what = what._replace(top=probe.top)
        if probe.kind == "attention":
            what = what._replace(bins=range(0, prompt, -(-prompt // probe.bins)))
        if probe.kind == "state" and (count := bisect_left(positions, prompt)) > MOST_STATES:
            raise RequestError(
                f"The state probe asks for {count:,} positions of the prompt, and the limit is {MOST_STATES:,}, since "
                f"each takes a step. Try positions=slice(0, None, {-(-prompt // MOST_STATES)})."
            )
        size += len(positions) * math.prod(shape_of(what, spec)) * (8 if what.kind in ("routing", "lens") else 4)
        probed[what] = positions
    if size > MOST_BYTES:
        raise RequestError(
            f"The probes could record {size / GIB:,.2f} GiB, and the limit for a request is {MOST_BYTES / GIB:g} GiB. "
            "Ask for fewer layers or positions, or lower max_new_tokens."
        )
    return probed


def read_steer(given: Any, spec: ModelSpec) -> Edit | None:
    """Vectors for one layer add up, and masks join."""
    vectors: dict[int, list[float]] = {}
    masks: dict[int, set[int]] = {}
    for item in _items(given):
        if isinstance(item, Steer):
            vector = _vector(item, spec.hidden_size)
            for layer in _layers(item.layers, None, spec, "Steer"):
                vectors[layer] = [*map(sum, zip(vectors[layer], vector, strict=True))] if layer in vectors else vector
        elif isinstance(item, MaskExperts):
            layers = _layers(item.layers, "experts", spec, "MaskExperts")
            assert spec.experts
            count, picks = spec.experts.count, spec.experts.picks
            experts = {whole("An expert", expert, 0, count - 1) for expert in _items(item.experts)}
            for layer in layers if experts else ():
                masks[layer] = masks.get(layer, set()) | experts
                if (left := count - len(masks[layer])) < picks:
                    raise RequestError(
                        f"The masks leave {left} of the experts in layer {layer}, and a token picks {picks}."
                    )
        else:
            raise RequestError(f"steer takes Steer and MaskExperts objects; got {item!r:.80}.")
    if not (vectors or masks):
        return None
    return Edit({layer: array("f", vector) for layer, vector in vectors.items()}, masks)


def changes_of(edit: Edit | None) -> tuple[tuple[int, bytes], ...]:
    """For the cache's key."""
    if edit is None:
        return ()
    masks = {layer: sorted(experts) for layer, experts in edit.masks.items()}
    content = repr((list(edit.vectors), masks)).encode() + b"".join(map(bytes, edit.vectors.values()))
    return ((0, digest_of(content)),)


def _items(given: Any) -> list[Any]:
    """One thing or several, which may be in an array or a tensor."""
    given = given.tolist() if hasattr(given, "tolist") else given
    several = is_list(given)
    if several and iter(given) is given:
        raise RequestError("Give a list rather than an iterator, which the first request would use up.")
    if isinstance(given, range) and given[2**22 :]:
        raise RequestError(f"{given!r:.80} has too many numbers to write out.")
    return [] if given is None else list(given) if several else [given]


def _indices(name: str, given: Any, count: int) -> slice | tuple[int, ...]:
    if isinstance(given, slice):
        start, stop = (
            at if at is None else whole(f"A {name}", at, -(2**31), 2**31) for at in (given.start, given.stop)
        )
        return slice(start, stop, whole(f"The step between {name}s", 1 if given.step is None else given.step, 1))
    return tuple(whole(f"A {name}", index, -count, count - 1) for index in _items(given))


def _layers(given: Any, part: str | None, spec: ModelSpec, who: str) -> tuple[int, ...]:
    count = len(spec.blocks)
    able = [layer for layer, block in enumerate(spec.blocks) if part in (None, block.mixer, block.ffn)]
    if not able:
        raise RequestError(f"{who} needs {part} layers, and this model has none.")
    indices = _indices("layer", slice(None) if given is None else given, count)
    layers = {*range(count)[indices]} & {*able} if isinstance(indices, slice) else {i % count for i in indices}
    if not layers or not layers <= {*able}:
        raise RequestError(f"{who} can take the layers {', '.join(map(str, able))}; got {given!r:.80}.")
    return tuple(sorted(layers))


def _positions(probe: Probe, prompt: int, end: int) -> Sequence[int]:
    given = _NAMED[probe.positions] if isinstance(probe.positions, str) else probe.positions
    positions: Sequence[int]
    if isinstance(given, slice):
        start, stop = (max(at + prompt, 0) if at and at < 0 else at for at in (given.start, given.stop))
        positions = range(prompt if probe.positions == "prompt" else end)[start : stop : given.step]
    else:
        positions = sorted({at + prompt if at < 0 else at for at in _items(given)})
    if not positions or positions[0] < 0 or positions[-1] >= end:
        raise RequestError(
            f"The {probe.kind} probe's positions must lie from 0 to {end - 1:,}, which are all that this request runs, "
            f"or from -{prompt:,} to -1 in its prompt; got {given!r:.80}."
        )
    return positions


def _vector(steer: Steer, size: int) -> list[float]:
    strength, values = real("strength", steer.strength, -1e9, 1e9), _items(steer.vector)
    if len(values) != size:
        raise RequestError(f"A steering vector must be flat, with {size:,} numbers; this has length {len(values):,}.")
    return [strength * real("A value of a steering vector", value, -1e9, 1e9) for value in values]
