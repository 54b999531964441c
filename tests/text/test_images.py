"""Pictures as people have them, against transformers' loader and processor; and those that cannot be read."""

import io
import shutil
import struct
import subprocess
import sys
import zlib
from dataclasses import replace

import numpy as np
import PIL.Image
import pytest

from qwlab import BudgetError, RequestError
from qwlab.loader.metadata import read_metadata
from qwlab.text.chat import render_chat
from qwlab.text.images import ImagePart, ImageReader
from qwlab.text.tokenizer import Tokenizer
from tests.support.engines import EXACT, open_engine, user
from tests.support.paths import ROOT
from tests.support.pictures import ask, assert_exact, chat_exact, data_url, picture, processors, saved, their_inputs

PHOTO = picture(200, 120)


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return saved(PHOTO, "JPEG", exif=exif)


def with_alpha(mode):
    image = PHOTO.convert(mode)
    image.putalpha(picture(200, 120, 1).convert("L"))
    return image


def claiming(width, height):
    """A PNG's start, with no pixels behind it."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 6, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + zlib.crc32(header).to_bytes(4) + b"\0\0\0\x09IDAT"


FILES = {f"JPEG turned {orientation}": turned(orientation) for orientation in range(1, 9)} | {
    "transparent PNG": saved(with_alpha("RGB")),
    "transparent grey": saved(with_alpha("L")),
    "transparent palette": saved(PHOTO.quantize(4), transparency=1),
    "greyscale": saved(PHOTO.convert("L"), "JPEG"),
    "black and white": saved(PHOTO.convert("1")),
    "CMYK": saved(PHOTO.convert("CMYK"), "JPEG"),
    "WebP": saved(with_alpha("RGB"), "WEBP"),
    "GIF": saved(PHOTO, "GIF", save_all=True, append_images=[picture(200, 120, 1)]),
    "BMP": saved(PHOTO, "BMP"),
    "one pixel": saved(picture(1, 1)),
    "a half that rounds to even": saved(picture(80, 112)),
}


@pytest.fixture(scope="module")
def engine(seeing):
    with open_engine(seeing) as engine:
        yield engine


@pytest.fixture
def reader(seeing):
    return ImageReader(replace(read_metadata(seeing).tower.spec, most_tokens=2048), longest=2**18)


def read(reader, source):
    return reader.read([ImagePart({"image": source}, "here", True)])[0]


@pytest.mark.parametrize("name", FILES)
def test_the_tower_gets_what_transformers_would_give_it(engine, seeing, name):
    import torch
    from transformers.image_utils import load_image

    (image,) = engine.tokenizer.apply_chat_template([ask(FILES[name])]).images
    opened = PIL.Image.open(io.BytesIO(FILES[name]))
    # The loader sets a photo upright, but drops transparency, which the processor lays over white.
    theirs = processors(seeing)[1](load_image(opened) if "turned" in name else opened)
    assert [1, 2 * image.rows, 2 * image.columns] == list(theirs["image_grid_thw"][0])
    ours = engine.model.tower._patches(torch.tensor(image.pixels))
    np.testing.assert_allclose(ours, theirs["pixel_values"], rtol=0, atol=1e-5)


def test_every_way_to_give_one(engine, seeing, tmp_path):
    data = FILES["JPEG turned 6"]
    (path := tmp_path / "photo.jpg").write_bytes(data)
    reply, url = chat_exact(engine, [ask(data, "?")]), data_url(data)
    parts = [{"type": "image", "image": each} for each in (path, str(path), PIL.Image.open(path), url)]
    for part in (*parts, {"type": "image_url", "image_url": {"url": url, "detail": "high"}}):
        assert engine.chat([user([part, "?"])], max_new_tokens=4, **EXACT).logprobs == pytest.approx(
            reply.logprobs, abs=1e-4
        )


def test_sixteen_bits_of_grey_are_not_clipped(reader):
    grey = PHOTO.convert("L")
    deep = PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert read(reader, saved(deep)).digest == read(reader, grey).digest


def test_a_larger_image_is_scaled_down(reader, start, seeing):
    sizes = {(640, 480): 300, (1920, 1080): 2040, (4032, 3024): 2028}
    assert {size: read(reader, PIL.Image.new("RGB", size)).end for size in sizes} == sizes
    narrow = replace(reader, spec=replace(reader.spec, most_tokens=3))
    assert [read(narrow, picture(*size)).end for size in ((400, 2), (2, 400), (20, 10))] == [3, 3, 2]
    reply = start(seeing, max_image_tokens=12).chat([ask(PHOTO)], max_new_tokens=2, **EXACT)
    assert_exact(seeing, [ask(PHOTO)], reply, size={"shortest_edge": 4096, "longest_edge": 12 * 1024})


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (saved(PHOTO)[:2000], "it is damaged"),
        (turned(1)[:2000], "it is damaged"),
        (b"", "is not a JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 10 10\n", "is not a JPEG"),
        (claiming(8193, 8192), "8,193 x 8,192 pixels, and the limit is 67,108,864"),
        (claiming(60_000, 60_000), "the limit is 67,108,864"),
        (picture(402, 2), "at most 200 times"),
        ("data:image/png;base64,A", "not base64"),
        ("no such file.png", "there is no file"),
        ("/dev/zero", "there is no file"),
        ("https://pictures.invalid/cat.png", "fetches nothing"),
        (np.zeros((8, 8, 3)), "not ndarray"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_one_that_cannot_be_read_is_refused_and_the_others_go_on(engine, seeing, source, cause, caplog):
    message = user(["?", {"type": "image", "image": source}])
    bad, good = engine.batch([[message], [ask(PHOTO)]], max_new_tokens=1, progress=False, **EXACT)
    assert "messages[0].content[1]" in bad.error and cause in bad.error
    assert_exact(seeing, [ask(PHOTO)], good)
    ids = engine.tokenizer.apply_chat_template([message, ask(PHOTO)])
    assert "[image: left out, not text]" in engine.tokenizer.decode(ids) and len(ids.images) == 1
    assert "Leaving out 1 of 2 images" in caplog.text


def test_too_many_are_refused_before_any_is_decoded(engine, reader):
    with pytest.raises(BudgetError, match="The images take 2,700 tokens or more"):
        engine.chat([ask(*[claiming(960, 960)] * 1000)])
    with pytest.raises(RequestError, match="pixels in all"):
        reader.read([ImagePart({"image": claiming(8192, 8192)}, "here", True)] * 17)


def test_video_and_a_model_with_no_tower_are_refused_by_name(engine, start, seeing):
    for part in ({"type": "video", "video": "a.mp4"}, {"type": "video_url", "video_url": {"url": "a.mp4"}}):
        with pytest.raises(RequestError, match="Video is not supported"):
            engine.chat([user([part])])
    for blind, cause in ((start(), "has no vision tower"), (start(seeing, image_input="off"), "IMAGE_INPUT is off")):
        with pytest.raises(RequestError, match=cause):
            blind.chat([ask(PHOTO)])


def test_the_largest_image_fits_under_a_cap_on_memory(tmp_path):
    """And a small file that would unpack to 3.6 GB is refused there."""
    PIL.Image.new("1", (8192, 8192)).save(tmp_path / "largest.png", transparency=0)
    (tmp_path / "bomb.png").write_bytes(claiming(30_000, 30_000) + zlib.compress(bytes(2**20)))
    program = """
import resource, sys, psutil
from qwlab.spec import VisionSpec
from qwlab.text.images import ImagePart, ImageReader
reader = ImageReader(VisionSpec(1, 4, 1, 1, 1, 16, 2, 2, 1, (), most_tokens=2048), longest=2**18)
def read(image): return reader.read([ImagePart({"image": image}, "here", False)])[0]
read(__import__("PIL.Image").Image.new("RGB", (8, 8)))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30,) * 2)
print(read(sys.argv[1] + "/bomb.png"), read(sys.argv[1] + "/largest.png").end)
"""
    done = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "None 2025\n" and "the limit is" in done.stderr, done.stderr


def test_qwens_own_template(seeing, real_configs, reader, tmp_path):
    folder = shutil.copytree(seeing, tmp_path / "model")
    shutil.copy(real_configs / "Qwen3.5-35B-A3B" / "chat_template.jinja", folder)
    thought = {"role": "assistant", "content": "A cat.", "reasoning_content": "It has whiskers."}
    chat = [ask(" One ", PHOTO, "\n"), thought, ask(picture(64, 96)) | {"role": "tool"}, ask(PHOTO, PHOTO, "Same?")]
    prompt = render_chat(Tokenizer(folder), chat, reader=reader)
    assert prompt.tokens == their_inputs(folder, chat)["input_ids"][0].tolist()
    assert [prompt.tokens[image.start - 1 : image.end + 1] for image in prompt.images] == [
        [261, *[263] * count, 262] for count in (24, 6, 24, 24)
    ]


def test_a_template_with_no_place_for_images(seeing, reader, tmp_path):
    folder = shutil.copytree(seeing, tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    with pytest.raises(RequestError, match="0 times for 1 images"):
        render_chat(Tokenizer(folder), [ask(PHOTO)], reader=reader)
