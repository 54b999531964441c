"""Pictures as data URLs: whole for a conversation, and small for a page."""

import base64
import io
from functools import lru_cache
from typing import Any

import PIL.Image

from qwlab.engine.engine import InferenceEngine
from qwlab.lab.conversation import PNG


def as_seen(engine: InferenceEngine, image: Any) -> str:
    """Upright, and at the size at which the model reads it. Raises if the engine would refuse it."""
    prompt = engine.runtime.parser.render([{"role": "user", "content": [{"type": "image", "image": image}]}], {})
    return _url(PIL.Image.fromarray(prompt.images[0].pixels), "png", compress_level=1)


def preview(image: PIL.Image.Image, side: int) -> str:
    image.thumbnail((side, side))
    return _url(image.convert("RGB"), "jpeg", quality=85)


@lru_cache(16)
def thumbnail(url: str) -> str:
    """Of what `as_seen` gave. One from a damaged file is blank."""
    try:
        return preview(PIL.Image.open(io.BytesIO(base64.b64decode(url.removeprefix(PNG))), formats=["PNG"]), 240)
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return preview(PIL.Image.new("RGB", (64, 64), "grey"), 64)


def _url(image: PIL.Image.Image, format: str, **options: Any) -> str:
    image.save(file := io.BytesIO(), format, **options)
    return f"data:image/{format};base64,{base64.b64encode(file.getvalue()).decode()}"
