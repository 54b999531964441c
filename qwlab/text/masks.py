"""Which tokens a grammar allows next, from llguidance. A mask has a little-endian bit for each id.

llguidance is given each token as the text that a reply shows for it, so a grammar holds for what the caller reads.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from qwlab.errors import ConfigError, RequestError
from qwlab.text.tags import END_THINK
from qwlab.text.tokenizer import Tokenizer


def mask_of(tokens: Iterable[int]) -> bytes:
    bits = sum(1 << token for token in set(tokens))
    return bits.to_bytes(-(-bits.bit_length() // 8), "little")


@lru_cache(256)
def is_valid(grammar: str) -> bool:
    matcher = _library().LLMatcher
    return not matcher.validate_grammar_with_warnings(grammar, limits=_limits())[0]


def lark_regex(regex: str) -> str:
    """Escaped to stand between slashes, and with only 0 to 9 as digits."""
    return str(_library().regex_to_lark(regex, "d"))


def _library() -> Any:
    try:
        import llguidance
    except ImportError:
        raise ConfigError(
            "choices, regex, json_schema and tool_choice need llguidance: pip install llguidance."
        ) from None
    return llguidance


def _limits() -> Any:
    """The usual 2,000 items a row are passed half-way through a reply by an object of 500 optional properties."""
    return _library().LLParserLimits(max_items_in_row=50_000, step_max_items=500_000, verbose_errors=False)


def mask_without(tokens: Iterable[int], size: int) -> bytes:
    return (int.from_bytes(mask_of(tokens), "little") ^ (1 << size) - 1).to_bytes(-(-size // 8), "little")


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, stop_ids: tuple[int, ...]) -> None:
        llguidance = _library()
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._spelt = spelt = tokenizer.spellings(size)
        for token in stop_ids:
            spelt[token] = b""
        self._closers = [token for token, data in enumerate(spelt) if b">" in data[:-1]]
        self._bytes = {data[0]: token for token, data in enumerate(spelt) if len(data) == 1}
        source = _Source(tokens=spelt, eos_token_id=stop_ids[0], bos_token_id=None, special_token_ids=stop_ids)
        source.encode = self.encode
        wrapper, slices = llguidance.TokenizerWrapper(source), llguidance.LLTokenizer.json_slices()
        self._trie = llguidance.LLTokenizer(wrapper, eos_token=list(stop_ids), slices=slices)
        self.compile, self.thinking_mask = lru_cache(64)(self._compile), lru_cache(16)(self._thinking_mask)

    def encode(self, data: bytes) -> list[int]:
        """Tokens that show as exactly `data`. A tokenizer may add a space, normalise, or find a special token."""
        tokens = self._tokenizer.encode(data.decode(errors="replace"), add_special_tokens=False)
        if self._tokenizer.reply_bytes(tokens) == data:
            return tokens
        return [self._bytes[byte] for byte in data if byte in self._bytes]

    def _compile(self, grammar: str) -> tuple[Any, bytes]:
        """A matcher for callers to copy, and its first mask."""
        matcher = _library().LLMatcher(self._trie, grammar, log_level=0, limits=_limits())
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise RequestError(f"regex, json_schema or a tool's parameters cannot be enforced: {failure(matcher)}")
        return matcher, mask

    def _thinking_mask(self, begun: bytes) -> bytes:
        """Neither a stop id, nor a token that would finish the closing tag, of which `begun` is out, and run on."""
        banned = [token for token in self._closers if END_THINK.encode() in begun + self._spelt[token][:-1]]
        return mask_without([*banned, *self._stop_ids], len(self._spelt))


class _Source(SimpleNamespace):
    """What llguidance asks of a tokenizer."""

    def __call__(self, data: bytes) -> Any:
        return self.encode(data)


def failure(matcher: Any) -> str:
    """llguidance's complaint, without its place in a grammar that the user never saw."""
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])[:300]
