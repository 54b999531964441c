"""Probes' readings as the Inspector's page draws them."""

import codecs
from typing import Any

import numpy as np
import PIL.Image

from qwlab.engine.engine import InferenceEngine
from qwlab.lab.describe import spell
from qwlab.lab.widgets.pictures import preview
from qwlab.probes import Reading, Readings
from qwlab.step import Image

AROUND = 48  # tokens of text that are shown on each side of the grid
EXCERPT = 16  # tokens from the start of a bin of attention, if it has more than one


def draw_grid(engine: InferenceEngine, tokens: list[int], reply_start: int, lens: Reading) -> dict[str, Any]:
    """`cells[layer][column]` is the likeliest token and its probability."""
    assert lens.ids is not None
    start, end = lens.positions[0], lens.positions[-1] + 1
    first, probabilities = max(start - AROUND, 0), _rounded(np.exp(lens.values[..., 0].T))
    return {
        "start": start,
        "length": len(tokens),
        "reply_start": reply_start,
        "mixers": [block.mixer for block in engine.runtime.spec.blocks],
        "read": _spell(engine, lens.tokens),
        "next": _spell(engine, tokens[start + 1 : end + 1]),
        "cells": [
            list(zip(_spell(engine, ids), row, strict=True))
            for ids, row in zip(lens.ids[..., 0].T.tolist(), probabilities, strict=True)
        ],
        "text_start": first,
        "text": _prose(engine, tokens[first : end + AROUND]),
    }


def draw_cell(engine: InferenceEngine, readings: Readings, position: int, layer: int) -> dict[str, Any]:
    cell: dict[str, Any] = {"position": position, "layer": layer}
    for kind, reading in readings.items():
        if layer not in reading.layers:
            continue
        at = reading.positions.index(position), reading.layers.index(layer)
        values, ids = reading.values[at], [] if reading.ids is None else reading.ids[at].tolist()
        if kind == "lens":
            cell["lens"] = list(zip(_spell(engine, ids), _rounded(np.exp(values)), strict=True))
        elif kind == "routing":
            cell["experts"] = list(zip(ids, _rounded(values), strict=True))
        else:
            cell["forgotten"] = _rounded(1 - values)
    return cell


def draw_attention(engine: InferenceEngine, tokens: list[int], reading: Reading) -> dict[str, Any]:
    """`mass[head][bin]`, without the last bin, which is for a reply."""
    assert reading.edges
    edges = reading.edges[:-1]
    width = edges[1] if len(edges) > 1 else 1
    if width == 1:
        texts = _prose(engine, tokens[: len(edges)])
    else:
        texts = ["".join(_prose(engine, tokens[edge : edge + EXCERPT])) for edge in edges]
    return {"width": width, "texts": texts, "mass": _rounded(reading.values[0, 0, :, :-1])}


def draw_picture(image: Image, reading: Reading) -> dict[str, Any]:
    """`mass[head][token]`, row by row."""
    drawn = {"src": preview(PIL.Image.fromarray(image.pixels), 640), "start": image.start, "columns": image.columns}
    return drawn | {"mass": _rounded(reading.values[0, 0, :, :-1], 7)}


def _spell(engine: InferenceEngine, tokens: list[int]) -> list[str]:
    return [spell(engine.tokenizer, token) for token in tokens]


def _prose(engine: InferenceEngine, tokens: list[int]) -> list[str]:
    """Each token's part of running text. A character made of several tokens goes to the last of them."""
    tokenizer, utf8 = engine.tokenizer, codecs.getincrementaldecoder("utf-8")(errors="replace")
    return [
        utf8.decode(tokenizer.token_bytes(token))
        if tokenizer.available and tokenizer.has_text(token)
        else spell(tokenizer, token)
        for token in tokens
    ]


def _rounded(values: np.ndarray, places: int = 5) -> Any:
    return values.astype(np.float64).round(places).tolist()
