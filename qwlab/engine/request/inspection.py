"""The option `probes`: checked against the model, and placed on a prompt."""

import hashlib
import math
import os
from bisect import bisect_left
from typing import Any, NamedTuple

from qwlab.checks import whole
from qwlab.engine.request import places
from qwlab.errors import RequestError
from qwlab.probes import KINDS, Probe
from qwlab.report import GIB
from qwlab.spec import ModelSpec
from qwlab.step import MAX_TOP_LOGPROBS, OF_THE_STATE, Encoder, ProbePositions, ProbeSpec

MOST_BYTES = GIB  # of one request's readings
MOST_BINS, MOST_GIVEN_BINS = 1024, 16_384  # the second is for a range, such as an image's
_ONLY_FOR = {"ids": "logits", "encoder": "features", "bias": "features", "threshold": "features"}


class CheckedProbe(NamedTuple):
    probe: ProbeSpec
    positions: str | places.Indices
    bins: int | range
    encoder: Encoder | None


def read_probes(given: Any, spec: ModelSpec) -> tuple[CheckedProbe, ...]:
    probes: dict[str, CheckedProbe] = {}
    for item in places.items_of(given):
        checked = _read_probe(Probe(item) if isinstance(item, str) else item, spec)
        if probes.setdefault(name := checked.probe.name, checked) is not checked:
            raise RequestError(f"There are two {name} probes. Give each its own name=, or join them into one.")
    return tuple(probes.values())


def place_probes(probes: tuple[CheckedProbe, ...], prompt: int, end: int, spec: ModelSpec) -> ProbePositions:
    """For a prompt of this length, in a request that runs the positions before `end`."""
    probed = {}
    for probe, given, bins, _ in probes:
        who = f"The {probe.name} probe"
        positions = places.in_order(places.place(given, prompt, end, who))
        if probe.kind == "attention":
            probe = probe._replace(bins=bins if isinstance(bins, range) else range(0, prompt, -(-prompt // bins)))
        if probe.kind in OF_THE_STATE:
            places.check_states(positions, prompt, who)
        probed[probe] = positions
    if (size := bytes_of(probed, end, spec)) > MOST_BYTES:
        raise RequestError(
            f"The probes could record {size / GIB:,.2f} GiB, and the limit for a request is {MOST_BYTES / GIB:g} GiB. "
            "Ask for fewer layers or positions, or lower max_new_tokens."
        )
    return probed


def check_total(size: int) -> None:
    """Of all the readings that one call returns."""
    if size > MOST_BYTES and size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise RequestError(
            f"The batch's readings would take {size / GIB:,.1f} GiB, and this machine has {memory / GIB:,.1f} GiB of "
            "memory. Run it in parts, or ask for fewer layers or positions."
        )


def bytes_of(probed: ProbePositions, end: int, spec: ModelSpec) -> int:
    """Of the readings at the positions before `end`."""
    return sum(
        bisect_left(positions, end) * math.prod(shape_of(probe, spec)) * (8 if has_ids(probe) else 4)
        for probe, positions in probed.items()
    )


def has_ids(probe: ProbeSpec) -> bool:
    return probe.kind in ("routing", "lens", "features") or bool(probe.ids)


def shape_of(probe: ProbeSpec, spec: ModelSpec) -> tuple[int, ...]:
    """Of one position's values."""
    layers = len(probe.layers)
    if probe.kind == "attention":
        return layers, spec.attention.heads, len(probe.bins) + 1
    if probe.kind in ("routing", "router") and spec.experts:
        return layers, spec.experts.picks if probe.kind == "routing" else spec.experts.count
    if probe.kind in ("decay", "state") and spec.delta:
        return layers, spec.delta.value_heads
    if probe.kind == "logits":
        return layers, len(probe.ids) or spec.vocab_size
    return (layers, probe.top) if probe.top else (layers, *places.part_shape(probe.kind, probe.layers[0], spec))


def _read_probe(probe: Any, spec: ModelSpec) -> CheckedProbe:
    if not isinstance(probe, Probe):
        raise RequestError(f"probes takes Probe objects or the names of kinds; got {probe!r:.80}.")
    if not isinstance(kind := probe.kind, str) or kind not in KINDS:
        raise RequestError(f"{kind!r:.40} is not a kind of probe; the kinds are {', '.join(KINDS)}.")
    if not isinstance(name := kind if probe.name is None else probe.name, str) or not name:
        raise RequestError(f"A probe's name must be a string that is not empty; got {name!r:.40}.")
    for argument, owner in _ONLY_FOR.items():
        if kind != owner and getattr(probe, argument) is not None:
            raise RequestError(f"{argument} is for a {owner} probe, and this is a {kind} probe.")
    wanted = "attention" if kind == "heads" and probe.layers is None and spec.count("attention") else probe.layers
    last = [len(spec.blocks) - 1] if kind == "logits" else []
    checked, encoder = ProbeSpec(kind, places.read_layers(wanted, kind, spec, f"The {name} probe", last), name), None
    if kind == "lens":
        checked = checked._replace(top=whole("top", probe.top, 1, min(MAX_TOP_LOGPROBS, spec.vocab_size)))
    elif kind == "features":
        digest, encoder = _encoder_of(probe, spec.hidden_size)
        checked = checked._replace(top=min(whole("top", probe.top, 1), len(encoder.weight)), encoder=digest)
    elif probe.ids is not None:
        if not (ids := [whole("An id", each, 0, spec.vocab_size - 1) for each in places.items_of(probe.ids)]):
            raise RequestError("ids is empty. Leave it out for the whole vocabulary.")
        checked = checked._replace(ids=tuple(ids))
    if not isinstance(bins := probe.bins, range):
        bins = whole("bins", bins, 1, MOST_BINS)
    elif not (0 <= bins.start < bins.stop < places.FAR and 0 < bins.step < places.FAR and len(bins) <= MOST_GIVEN_BINS):
        raise RequestError(f"A range of bins must rise from 0 or more, and have 1 to {MOST_GIVEN_BINS:,} positions.")
    return CheckedProbe(checked, places.read_positions(probe.positions), bins, encoder)


def _encoder_of(probe: Probe, hidden: int) -> tuple[bytes, Encoder]:
    """With its digest. The probe keeps both, since copying and hashing an autoencoder takes longer than a request."""
    import numpy

    if probe.encoder is None:
        raise RequestError(f"A features probe needs encoder=, a matrix [features, {hidden:,}].")
    if "_encoder" not in vars(probe) or vars(probe)["_encoder"][1].weight.shape[1] != hidden:
        weight = numpy.atleast_2d(places.floats_of("The encoder", probe.encoder))
        if weight.shape[1:] != (hidden,) or not len(weight):
            advice = " Transpose it." if len(weight) == hidden else ""
            raise RequestError(f"An encoder must be [features, {hidden:,}]; this is {list(weight.shape)}.{advice}")
        encoder = Encoder(weight, *(numpy.full(len(weight), fill, numpy.float32) for fill in (0, -math.inf)))
        for name in ("bias", "threshold"):
            if (given := getattr(probe, name)) is not None:
                if (values := places.floats_of(f"The {name}", given)).shape not in ((), (len(weight),)):
                    raise RequestError(
                        f"The {name} must be a number, or one for each of the {len(weight):,} features; "
                        f"this is {list(values.shape)}."
                    )
                getattr(encoder, name)[:] = values
        digest = b"".join(hashlib.sha256(array).digest() for array in encoder)
        vars(probe)["_encoder"] = digest, encoder
    found: tuple[bytes, Encoder] = vars(probe)["_encoder"]
    return found
