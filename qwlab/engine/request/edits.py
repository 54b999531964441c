"""The option `steer`: checked against the model, placed on a prompt, and cut to a row."""

import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

from qwlab.cache.key import digest_of
from qwlab.checks import real, whole
from qwlab.engine.request import places
from qwlab.errors import RequestError
from qwlab.probes import WRITABLE, Ablate, MaskExperts, Patch, Project, Reading, Steer
from qwlab.spec import ModelSpec
from qwlab.step import Edit

WITH_HEADS = ("heads", "recurrent")


class CheckedEdit(NamedTuple):
    edit: Edit
    positions: str | places.Indices
    who: str  # the name of its class


def read_edits(given: Any, spec: ModelSpec, model: str) -> tuple[CheckedEdit, ...]:
    edits = []
    for item in places.items_of(given):
        if isinstance(item, CheckedEdit):  # a batch checks and copies its common edits once
            edits.append(item)
            continue
        if isinstance(item, Steer | Project):
            edit = _direction(item, spec)
        elif isinstance(item, MaskExperts):
            edit = _mask(item, spec)
        elif isinstance(item, Patch):
            edit = _patch(item, spec, model)
        elif isinstance(item, Ablate):
            edit = _ablation(item, spec)
        else:
            advice = " Wrap a reading in Patch." if isinstance(item, Reading) else ""
            raise RequestError(f"steer takes Steer, Project, MaskExperts, Patch and Ablate; got {item!r:.80}.{advice}")
        positions = item.reading.positions if isinstance(item, Patch) and item.positions is None else item.positions
        if edit.action != "mask" or edit.values.any():
            edit = edit._replace(digest=hashlib.sha256(edit.values).digest())
            edits.append(CheckedEdit(edit, places.read_positions(positions), type(item).__name__))
    return tuple(edits)


def place_edits(edits: tuple[CheckedEdit, ...], prompt: int, end: int, spec: ModelSpec) -> tuple[Edit, ...]:
    """For a prompt of this length, in a request that runs the positions before `end`."""
    placed = []
    for turn, (edit, given, who) in enumerate(edits):
        values, wanted = edit.values, places.place(given, prompt, end, who, endless=who != "Patch")
        positions = places.in_order(wanted)
        if who == "Patch":
            if not len(wanted) == len(positions) == len(values):
                raise RequestError(
                    f"Patch needs a different position for each of its reading's {len(values):,}; got "
                    f"{len(positions):,}. reading.at(positions) gives a part of a reading."
                )
            if list(wanted) != list(positions):
                values = values[sorted(range(len(wanted)), key=wanted.__getitem__)]
        if edit.kind == "recurrent":
            places.check_states(positions, prompt, who)
        digest = digest_of(repr((turn, edit[:3], edit.heads, wanted, values.shape, edit.digest)).encode())
        placed.append(edit._replace(values=values, positions=positions, digest=digest))
    _check_masks([edit for edit in placed if edit.action == "mask"], end, spec)
    return tuple(placed)


def edits_within(edits: Sequence[Edit], start: int, end: int) -> list[Edit]:
    found = []
    for edit in edits:
        cut = slice(bisect_left(edit.positions, start), bisect_left(edit.positions, end))
        if cut.start < cut.stop:
            values = edit.values[cut] if len(edit.values) > 1 else edit.values
            found.append(edit._replace(positions=edit.positions[cut], values=values))
    return found


def _direction(item: Steer | Project, spec: ModelSpec) -> Edit:
    import numpy

    who = type(item).__name__
    vector = places.floats_of(f"The vector of {who}", item.vector).astype(numpy.float64)
    if vector.shape != (spec.hidden_size,):
        raise RequestError(
            f"The vector of {who} must be flat, with {spec.hidden_size:,} numbers; this is {list(vector.shape)}."
        )
    if isinstance(item, Steer):
        action, vector = "add", vector * real("strength", item.strength, -1e9, 1e9)
    elif length := numpy.linalg.norm(vector):
        action, vector = "project", vector / length
    else:
        raise RequestError("The vector of Project is zero, so it has no direction.")
    values = places.floats_of(f"The vector of {who}", vector)[None, None]
    return Edit(action, "hidden", places.read_layers(item.layers, "hidden", spec, who), values)


def _mask(item: MaskExperts, spec: ModelSpec) -> Edit:
    import numpy

    layers = places.read_layers(item.layers, "router", spec, "MaskExperts")
    assert spec.experts
    values = numpy.zeros((1, 1, count := spec.experts.count), numpy.float32)
    values[..., [whole("An expert", expert, 0, count - 1) for expert in places.items_of(item.experts)]] = 1
    return Edit("mask", "router", layers, values)


def _check_masks(masks: list[Edit], end: int, spec: ModelSpec) -> None:
    """Masks that meet in a layer and at a position join."""
    if not (masks and spec.experts):
        return
    import numpy

    meetings = [masks]
    if len({repr(mask.positions) for mask in masks}) > 1:
        on = numpy.zeros((len(masks), end), bool)
        for line, mask in zip(on, masks, strict=True):
            line[list(mask.positions[: bisect_left(mask.positions, end)])] = True
        patterns = numpy.unique(on, axis=1).T
        meetings = [[masks[index] for index in numpy.flatnonzero(pattern)] for pattern in patterns]
    for meeting in meetings:
        masked = numpy.zeros((len(spec.blocks), spec.experts.count))
        for mask in meeting:
            masked[list(mask.layers)] += mask.values[0]
        if (left := (masked == 0).sum(1)).min() < spec.experts.picks:
            raise RequestError(
                f"The masks leave {left.min()} of the experts in layer {left.argmin()}, and a token picks "
                f"{spec.experts.picks}."
            )


def _patch(item: Patch, spec: ModelSpec, model: str) -> Edit:
    if not isinstance(reading := item.reading, Reading):
        raise RequestError(f'Patch takes a Reading, such as reply.probes["hidden"], not {type(reading).__name__}.')
    _check_kind(kind := reading.kind, "Patch")
    if reading.model not in (None, model):
        raise RequestError(
            f"The reading was made by another model, {reading.model}, and this is {model}. To patch from one to the "
            "other on purpose, use dataclasses.replace(reading, model=None)."
        )
    if not (len(reading.positions) and len(reading.layers)):
        raise RequestError("The reading is empty: its request ended before the probe's first position.")
    places.read_layers(reading.layers, kind, spec, f"A {kind} patch")
    has = [layer % len(spec.blocks) for layer in reading.layers]
    layers = places.read_layers(item.layers, kind, spec, "A patch of this reading", has)
    shape = len(reading.positions), len(has), *places.part_shape(kind, layers[0], spec)
    if (given := tuple(getattr(reading.values, "shape", ()))) != shape:
        raise RequestError(f"For this model, the {kind} reading's values must have the shape {shape}; got {given}.")
    heads, values = _heads(item.heads, kind, shape[2]), reading.values[:, [has.index(layer) for layer in layers]]
    values = places.floats_of("The reading", values[:, :, list(heads)] if heads else values)
    return Edit("write", kind, layers, values, heads)


def _ablation(item: Ablate, spec: ModelSpec) -> Edit:
    _check_kind(kind := item.kind, "Ablate")
    layers = places.read_layers(item.layers, kind, spec, f"An ablation of {kind}")
    shape = 1, len(layers), *places.part_shape(kind, layers[0], spec)
    heads, given = _heads(item.heads, kind, shape[2]), places.floats_of("The value of Ablate", item.value)
    values = given.reshape((1,) * (len(shape) - given.ndim) + given.shape)
    if heads and values.shape[2] == shape[2]:  # it has every head's
        values = values[:, :, list(heads)].copy()
    needed = (*shape[:2], len(heads), *shape[3:]) if heads else shape
    if values.ndim > len(needed) or any(n not in (1, m) for n, m in zip(values.shape, needed, strict=True)):
        raise RequestError(
            f"The value of Ablate must be a number, or have the shape {shape[2:]} or, with one for each layer, "
            f"{shape[1:]}; got {given.shape}."
        )
    return Edit("write", kind, layers, values, heads)


def _check_kind(kind: Any, who: str) -> None:
    if not isinstance(kind, str) or kind not in WRITABLE:
        raise RequestError(f"{who} can write the kinds {', '.join(WRITABLE)}; got {kind!r:.40}.")


def _heads(given: Any, kind: str, count: int) -> tuple[int, ...]:
    if kind in WITH_HEADS:
        return places.choose("head", given, count, range(count), "An edit of this layer")
    if given is not None:
        raise RequestError(f"heads= is for the kinds {' and '.join(WITH_HEADS)}, and this edit's is {kind}.")
    return ()
