"""The table of settings: each one's name, parser, default and help.

A parser takes a typed value or the text that a person would write, and raises ValueError with what it expected.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

DEFAULT_MODEL = "Qwen/Qwen3.5-0.8B"

Parser = Callable[[Any], Any]

_ON = ("1", "true", "yes", "on", "y", "t", "enabled")
_OFF = ("0", "false", "no", "off", "n", "f", "disabled")


class Setting(NamedTuple):
    name: str
    parser: Parser
    help: str
    default: Any = None


def _word(value: object) -> str:
    return str(value).strip().lower()


def _path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in os.fsdecode(value):
        raise ValueError("a folder or a hub id")
    path = os.fsdecode(value).strip()
    if path.startswith(("~\\", ".\\", "..\\")):  # as PowerShell completes it
        path = path.replace("\\", "/")
    return os.path.expanduser(path)


def _switch(value: object) -> bool:
    if _word(value) not in _ON + _OFF:
        raise ValueError("on or off (or true/false, yes/no, 1/0)")
    return _word(value) in _ON


def _choice(*choices: str, aliases: dict[str, str | None] | None = None, hint: str = "") -> Parser:
    names: dict[str, str | None] = {choice: choice for choice in choices}
    names.update(aliases or {})

    def parse(value: object) -> str | None:
        word = _word(value).removeprefix("torch.")
        if word not in names:
            raise ValueError(f"{', '.join(choices[:-1])} or {choices[-1]}{hint}")
        return names[word]

    return parse


def _count(least: int) -> Parser:
    def parse(value: object) -> int:
        # Groups of three digits are thousands. `120.000` and `128k` each have two readings, so they are refused.
        match = re.fullmatch(r"\+?(\d+(?:_\d+)*|[1-9]\d{0,2}(?:[, ']\d{3})+)(?:\.00?)?", _word(value))
        if not match or (count := int(re.sub(r"\D", "", match[1]))) < least:
            raise ValueError(f"a whole number, {least} or more, in plain digits")
        return count

    return parse


def _decimal(text: str) -> float | None:
    # A comma before one or two digits can only be a decimal comma.
    if re.fullmatch(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d\d?)?|\d+,\d\d?", text):
        return float(text.replace(",", "."))
    return None


def _gigabytes(*, zero: bool) -> Parser:
    def parse(value: object) -> float:
        size = _decimal(re.sub(r"\s*(gib|gb|g)$", "", _word(value)))
        if size is None or (size == 0 and not zero):
            raise ValueError(f"a size in GB, {'0 or more' if zero else 'above 0'}, such as 48 or 2.5")
        return size

    return parse


def _fraction(value: object) -> float:
    word = _word(value)
    number = _decimal(word.removesuffix("%").strip())
    if number is not None and word.endswith("%"):
        number /= 100
    if number is None or not 0 < number <= 1:
        raise ValueError("a fraction above 0 and at most 1, such as 0.9 or 90%")
    return number


def _factor(value: object) -> float:
    factor = _decimal(_word(value).removesuffix("x"))
    if factor is None or not 1 <= factor <= 64:
        raise ValueError("a number from 1 to 64, such as 4")
    return factor


def _page_size(value: object) -> int:
    if _word(value).removesuffix(".0") not in [str(2**power) for power in range(9)]:
        raise ValueError("a power of two from 1 to 256")
    return int(float(_word(value)))


def _devices(value: object) -> tuple[int, ...]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        value = ",".join(map("{}".format, value))  # str would spell out a tensor
    words = re.split(r"\s*[,;]\s*|\s+", _word(value).strip("[](), "))
    if not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
        raise ValueError("different GPU numbers, such as 2,3 (for no GPU, set DEVICE=cpu)")
    return tuple(map(int, words))


def _or_auto(parser: Parser) -> Parser:
    return lambda value: None if _word(value) in ("auto", "none", "null", "all") else parser(value)


def _setting(parser: Parser, help: str, default: Any = None) -> Any:
    return field(default=default, metadata={"parser": parser, "help": help})


_AUTO_COUNT = _or_auto(_count(1))
_DEVICE = _choice("auto", "cuda", "cpu", "mps", aliases={"gpu": "cuda"}, hint=" (CUDA_VISIBLE_DEVICES picks the GPU)")
_DTYPES: dict[str, str | None] = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}
_DTYPE = _choice("auto", "bfloat16", "float16", "float32", aliases=_DTYPES)
_COLLECTIVES = _choice("auto", "nccl", "gloo")
_SPECULATION = _choice("auto", "off", "mtp", "ngram", aliases=dict.fromkeys((*_OFF, "none"), "off"))
_QUANTIZE = _choice("none", "int4", "int8", aliases=dict.fromkeys((*_OFF, "none")))
_AUTO_SWITCH = _choice(
    "auto", "on", "off", aliases={**dict.fromkeys(_ON, "on"), **dict.fromkeys((*_OFF, "none"), "off")}
)
_KV_DTYPE = _choice("auto", "fp8", aliases=dict.fromkeys(("fp8_e4m3", "float8_e4m3fn", "float8"), "fp8"))


@dataclass(init=False, repr=False)
class Settings:
    model_path: str = _setting(_path, "a folder, a hub id, a .gguf file, or owner/model:file.gguf", DEFAULT_MODEL)
    cuda_visible_devices: tuple[int, ...] | None = _setting(_or_auto(_devices), "the GPUs to use, such as 2,3")
    device: str = _setting(_DEVICE, "auto, cuda, cpu or mps", "auto")
    dtype: str = _setting(_DTYPE, "auto, bfloat16, float16 or float32", "auto")
    kernels: str = _setting(_choice("auto", "triton", "torch"), "auto, triton or torch (the reference path)", "auto")
    tensor_parallel_size: int | None = _setting(_AUTO_COUNT, "how many GPUs share the model")
    collectives: str = _setting(_COLLECTIVES, "auto, nccl or gloo (slow; ranks may share a GPU)", "auto")
    max_gpu_memory_gb: float | None = _setting(_or_auto(_gigabytes(zero=False)), "GiB of each GPU to count on")
    safety_margin_gb: float = _setting(_gigabytes(zero=True), "GiB of that to leave unused", 2.0)
    high_watermark: float = _setting(_fraction, "pool occupancy at which admission stops", 0.95)
    low_watermark: float = _setting(_fraction, "pool occupancy at which admission resumes", 0.85)
    block_size: int = _setting(_page_size, "tokens in a page of the KV cache", 16)
    num_gpu_blocks: int | None = _setting(_AUTO_COUNT, "a ceiling on the number of pages, on a CPU too")
    max_sequence_length: int | None = _setting(_AUTO_COUNT, "the most tokens in a prompt and its reply together")
    max_num_seqs: int | None = _setting(_AUTO_COUNT, "the most sequences that run at once")
    max_num_batched_tokens: int | None = _setting(_AUTO_COUNT, "the most tokens in one step")
    prefix_cache: bool = _setting(_switch, "reuse the cache of prompts that start alike: on or off", True)
    max_snapshots: int | None = _setting(_or_auto(_count(0)), "recurrent states kept for a hybrid's prefix cache")
    speculation: str = _setting(_SPECULATION, "speculative decoding: auto, off, mtp or ngram", "auto")
    draft_vocab_size: int = _setting(_count(1), "the MTP head drafts only ids below this", 32_768)
    quantize: str | None = _setting(_QUANTIZE, "quantise 16-bit weights at load: none, int4 or int8")
    expert_offload: str = _setting(_AUTO_SWITCH, "keep experts in host memory: auto, on or off", "auto")
    kv_cache_dtype: str = _setting(_KV_DTYPE, "auto, or fp8 for smaller pages, which is lossy", "auto")
    yarn_factor: float | None = _setting(_or_auto(_factor), "stretch the model's positions this many times")
    image_input: str = _setting(_AUTO_SWITCH, "load the vision tower: auto, on or off", "auto")
    max_image_tokens: int = _setting(_count(1), "a larger image is scaled down to this many tokens", 2048)
    max_adapters: int = _setting(_count(0), "slots for LoRA adapters", 4)
    batch_invariant: bool = _setting(_switch, "give a request the same bits whatever else runs: on or off", False)
    worker_process: bool = _setting(_switch, "run even a single rank in a process of its own: on or off", False)


SETTINGS = tuple(Setting(each.name, default=each.default, **each.metadata) for each in fields(Settings))
