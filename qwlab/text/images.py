"""From a message's image parts to upright RGB pixels of the size that the model takes.

Nothing here opens a URL, and a path only for a caller in this process. Every header is read before any image is
decoded, so a request that is too large costs almost nothing.
"""

import base64
import hashlib
import io
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

from qwlab.errors import BudgetError, RequestError
from qwlab.spec import VisionSpec
from qwlab.step import Image
from qwlab.textfile import warn_once

START, PAD = "<|vision_start|>", "<|image_pad|>"
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")  # some of Pillow's others start programs
MOST_PIXELS = 2**26  # a 64-megapixel photo; decoding one takes about 1 GiB
MOST_PIXELS_IN_ALL = 2**30  # of one prompt
MOST_FILE_BYTES = 2**28
MOST_ASPECT = 200
REMEMBERED, REMEMBERED_BYTES = 32, 2**22  # files, each up to this size: a client sends its history's at every turn
# By EXIF's orientation, Pillow's number for the turn that sets a photo upright. Its own function rewrites all the
# metadata too, and fails on some cameras'.
_TURNS = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}


class ImagePart(NamedTuple):
    part: Mapping[str, Any]
    where: str
    strict: bool  # if it cannot be read, that is an error; otherwise it is left out


class PromptIds(list[int]):
    """Token ids, with the images that some of them stand for. Adding ids, or cutting some off the end, keeps them."""

    def __init__(self, ids: Iterable[int], images: tuple[Image, ...] = ()) -> None:
        super().__init__(ids)
        self.images = images

    def __add__(self, more: Any) -> Any:
        return PromptIds(super().__add__(more), self.images)

    def __getitem__(self, index: Any) -> Any:
        found: Any = super().__getitem__(index)
        if isinstance(index, slice) and not index.start and index.step is None:
            return PromptIds(found, tuple(image for image in self.images if image.start < len(found)))
        return found


def with_images(ids: list[int], images: tuple[Image, ...]) -> list[int]:
    return PromptIds(ids, images) if images else ids


@dataclass(frozen=True)
class ImageReader:
    spec: VisionSpec | None = None
    absent: str = "This model has no vision tower."  # why there is no spec
    longest: int = 0  # sequence
    paths: bool = True  # whether a part may name a file
    recall: Any = field(default_factory=lambda: lru_cache(REMEMBERED)(_decode))

    def __reduce__(self) -> tuple[Any, ...]:
        """A tokenizer holds one, and is pickled without the images that it remembers."""
        return ImageReader, (self.spec, self.absent, self.longest, self.paths)

    def read(self, parts: Sequence[ImagePart]) -> list[Image | None]:
        """Each starts at 0. None stands for one that is left out."""
        if not (spec := self.spec):
            if strict := next((part for part in parts if part.strict), None):
                raise RequestError(f"{strict.where} is an image, but the engine runs text only. {self.absent}")
            if parts:
                warn_once(f"Images in a history or a tool's result are left out. {self.absent}")
            return [None] * len(parts)
        sources, tokens, pixels, problems = {}, 0, 0, list[str]()
        for index, part in enumerate(parts):
            with _explained(part, problems):
                size = _open(source := self._source(part.part)).size
                tokens, pixels = tokens + math.prod(_grid(size, spec)), pixels + math.prod(size)
                sources[index] = source
            if pixels > MOST_PIXELS_IN_ALL:
                raise RequestError(f"The images have over {MOST_PIXELS_IN_ALL:,} pixels in all. Scale them down.")
            if tokens > self.longest:
                raise BudgetError(
                    f"The images take {tokens:,} tokens or more, and the longest sequence is {self.longest:,}. "
                    "Send fewer, or lower MAX_IMAGE_TOKENS."
                )
        images: list[Image | None] = [None] * len(parts)
        for index, source in sources.items():
            with _explained(parts[index], problems):
                small = isinstance(source, bytes) and len(source) <= REMEMBERED_BYTES
                images[index] = (self.recall if small else _decode)(source, spec)
        if problems:
            logging.getLogger("qwlab").warning(
                "Leaving out %d of %d images. %s", len(problems), len(parts), problems[0]
            )
        return images

    def _source(self, part: Mapping[str, Any]) -> Any:
        """A file's bytes, a path or a PIL image. The parts of OpenAI, Anthropic and MCP each have their own key."""
        holder = next((part[key] for key in ("image_url", "source") if isinstance(part.get(key), Mapping)), part)
        key = next((key for key in ("image", "image_url", "url", "data") if holder.get(key) is not None), "")
        given = holder.get(key)
        if isinstance(given, str) and (key == "data" or given[:5].lower() == "data:"):
            try:
                return base64.b64decode(given if key == "data" else given.partition(",")[2])
            except ValueError:
                raise RequestError("its data is not base64") from None
        if not (self.paths and key == "image") or (isinstance(given, str) and "://" in given):
            raise RequestError("qwlab fetches nothing, so send its bytes, as in data:image/png;base64,...")
        if isinstance(given, str | os.PathLike):
            if not os.path.isfile(path := os.path.expanduser(os.fsdecode(given))):
                raise RequestError(f"there is no file {path!r:.200}")
            if os.path.getsize(path) > MOST_FILE_BYTES:
                raise RequestError(f"{path} is larger than {MOST_FILE_BYTES >> 20} MiB")
            return path
        return given


@contextmanager
def _explained(part: ImagePart, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders share no base class for a damaged file.
        cause = str(error) if isinstance(error, RequestError) else f"it is damaged ({str(error)[:200]})"
        if isinstance(error, MemoryError):
            cause = "there is not enough memory to decode it"
        problems.append(f"The image in {part.where} cannot be read: {cause}.")
        if part.strict:
            raise RequestError(problems[-1]) from None


def _open(source: Any) -> Any:
    """Only as far as its header."""
    import PIL.Image

    limit = f"and the limit is {MOST_PIXELS:,}. Scale it down"
    if isinstance(source, str):
        with open(source, "rb") as file:
            source = file.read(MOST_FILE_BYTES)
    if isinstance(source, bytes | bytearray | memoryview):
        try:
            source = PIL.Image.open(io.BytesIO(source), formats=FORMATS)
        except PIL.UnidentifiedImageError:
            raise RequestError("it is damaged, or is not a JPEG, PNG, WebP, GIF or BMP file") from None
        except PIL.Image.DecompressionBombError:
            raise RequestError(f"it has far too many pixels, {limit}") from None
    if not isinstance(source, PIL.Image.Image):
        raise RequestError(f"it must be a PIL image, a file's bytes or a path, not {type(source).__name__}")
    width, height = source.size
    if width * height > MOST_PIXELS:
        raise RequestError(f"it has {width:,} x {height:,} pixels, {limit}")
    if not 0 < max(width, height) <= MOST_ASPECT * min(width, height):
        raise RequestError(f"it is {width:,} x {height:,}, and one side may be at most {MOST_ASPECT} times the other")
    return source


def _grid(size: tuple[int, int], spec: VisionSpec) -> tuple[int, int]:
    """Rows and columns of tokens, by the rule of transformers' processor."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    side, most = spec.token_side, spec.most_tokens
    height, width = smart_resize(size[1], size[0], side, min(spec.least_pixels, most * side**2), most * side**2)
    rows, columns = height // side, width // side
    while rows * columns > most:  # its rounding can pass a low limit
        rows, columns = (rows - 1, columns) if rows > columns else (rows, columns - 1)
    return rows, columns


def _decode(source: Any, spec: VisionSpec) -> Image:
    """As transformers' loader and processor, but for the normalising, which is left to the device."""
    import numpy
    import PIL.Image

    image = _open(source)
    image.load()
    if (turn := _TURNS.get(image.getexif().get(0x0112))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = PIL.Image.fromarray((numpy.asarray(image) >> 8).astype(numpy.uint8))
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = PIL.Image.alpha_composite(PIL.Image.new("RGBA", image.size, "white"), image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    rows, columns = _grid(image.size, spec)
    size = columns * spec.token_side, rows * spec.token_side
    pixels = numpy.asarray(image.resize(size, PIL.Image.Resampling.BICUBIC))
    return Image(0, rows, columns, hashlib.sha256(pixels.data).digest() + columns.to_bytes(4), pixels)
