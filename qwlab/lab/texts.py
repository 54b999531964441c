"""The bundled passage of plain English, and prompts of any length made from it."""

import itertools
from importlib.resources import files

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine


def bundled_text() -> str:
    return files(__package__).joinpath("check_text.txt").read_text("utf-8")


def sample_text(engine: InferenceEngine, tokens: int) -> str:
    """About this many tokens of plain English: the bundled text, over and over."""
    return engine.tokenizer.decode(filler(engine, whole("tokens", tokens, 1)))


def filler(engine: InferenceEngine, tokens: int) -> list[int]:
    text = bundled_text() + "\n"
    return list(itertools.islice(itertools.cycle(engine.tokenizer.encode(text, add_special_tokens=False)), tokens))
