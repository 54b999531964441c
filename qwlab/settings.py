"""The table of settings: each one's name, parser, default and help.

A parser takes a typed value or the text that a person would write, and raises ValueError with what it expected.
"""

import operator
import os
import re
import unicodedata
from collections.abc import Callable, Iterable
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
    return unicodedata.normalize("NFKC", str(value)).strip().lower()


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


def _page_size(value: object) -> int:
    try:
        size: int = _count(1)(value)
    except ValueError:
        size = 0
    if size not in [2**power for power in range(9)]:
        raise ValueError("a power of two from 1 to 256")
    return size


def _devices(value: object) -> tuple[int, ...]:
    if isinstance(value, Iterable) and not isinstance(value, str):
        try:
            value = ",".join(str(operator.index(item) if not isinstance(item, str) else item) for item in value)
        except TypeError:
            value = ""
    words = re.split(r"\s*[,;]\s*|\s+", _word(value).strip("[](), "))
    if not all(word.isdecimal() for word in words) or len(set(map(int, words))) < len(words):
        raise ValueError("different GPU numbers, such as 2,3 (for no GPU, set DEVICE=cpu)")
    return tuple(map(int, words))


def _or_auto(parser: Parser) -> Parser:
    return lambda value: None if _word(value) in ("auto", "none", "null", "all") else parser(value)


_DTYPES: dict[str, str | None] = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32"}

SETTINGS = (
    Setting("model_path", _path, "a folder, a hub id, a .gguf file, or owner/model:file.gguf", DEFAULT_MODEL),
    Setting("cuda_visible_devices", _or_auto(_devices), "the GPUs that may be used, such as 2,3"),
    Setting(
        "device",
        _choice("auto", "cuda", "cpu", "mps", aliases={"gpu": "cuda"}, hint=" (CUDA_VISIBLE_DEVICES picks the GPU)"),
        "auto, cuda, cpu or mps",
        "auto",
    ),
    Setting(
        "dtype",
        _choice("auto", "bfloat16", "float16", "float32", aliases=_DTYPES),
        "auto, bfloat16, float16 or float32",
        "auto",
    ),
    Setting("kernels", _choice("auto", "triton", "torch"), "auto, triton or torch (the plain reference path)", "auto"),
    Setting("tensor_parallel_size", _or_auto(_count(1)), "how many GPUs share the model"),
    Setting("collectives", _choice("auto", "nccl", "gloo"), "auto, nccl or gloo (slow; ranks may share a GPU)", "auto"),
    Setting("max_gpu_memory_gb", _or_auto(_gigabytes(zero=False)), "GiB of each GPU that the engine may count on"),
    Setting("safety_margin_gb", _gigabytes(zero=True), "GiB of that to leave unused", 2.0),
    Setting("high_watermark", _fraction, "pool occupancy at which admission stops", 0.95),
    Setting("low_watermark", _fraction, "pool occupancy at which admission resumes", 0.85),
    Setting("block_size", _page_size, "tokens in a page of the KV cache", 16),
    Setting("num_gpu_blocks", _or_auto(_count(1)), "a ceiling on the number of pages, on a CPU too"),
    Setting("max_sequence_length", _or_auto(_count(1)), "the most tokens in a prompt and its reply together"),
    Setting("max_num_seqs", _or_auto(_count(1)), "the most sequences that run at once"),
    Setting("max_num_batched_tokens", _or_auto(_count(1)), "the most tokens in one step"),
    Setting("prefix_cache", _switch, "reuse the cache of prompts that start alike: on or off", True),
    Setting("max_snapshots", _or_auto(_count(0)), "recurrent states kept for the prefix cache, in hybrid models"),
    Setting(
        "speculation",
        _choice("auto", "off", "mtp", "ngram", aliases=dict.fromkeys((*_OFF, "none"), "off")),
        "speculative decoding: auto, off, mtp or ngram",
        "auto",
    ),
    Setting("draft_vocab_size", _count(1), "the MTP head drafts only ids below this", 32_768),
    Setting(
        "quantize",
        _choice("none", "int4", "int8", aliases=dict.fromkeys((*_OFF, "none"))),
        "quantise 16-bit weights at load: none, int4 or int8",
    ),
    Setting("max_adapters", _count(0), "slots for LoRA adapters", 4),
)
