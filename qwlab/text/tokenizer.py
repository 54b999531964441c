"""A checkpoint's tokenizer and chat template, read on first use.

`tokenizer.json` is followed as written. transformers takes seconds to import, and may swap the file's split rule for
that of the class that the config names, so it only loads folders that have no such file.
"""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, SupportsIndex

from qwlab.errors import CheckpointError, RequestError
from qwlab.text.tags import TAGS
from qwlab.textfile import parse_json, read_text

_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

# A byte-level vocabulary spells a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Tokenizer:
    """Text to ids and back. A folder with no tokenizer files gives one that is not `available`."""

    apply_chat_template: Callable[..., list[int]]  # an engine binds it, since rendering a chat builds on this module

    def __init__(self, folder: Path) -> None:
        self.folder = Path(folder).absolute()
        self._spelt: dict[int, bytes] = {}

    def __repr__(self) -> str:
        return f"Tokenizer({str(self.folder)!r})"

    @cached_property
    def available(self) -> bool:
        return any((self.folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))

    def load(self) -> None:
        """Read every file now, so that no request waits for one, or fails because it has gone."""
        if self.available:
            self.reply_bytes([0])
        self.chat_templates  # noqa: B018

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`, with what the tokenizer itself adds, such as a BOS."""
        return list(self.encoding(text, add_special_tokens).ids)

    def encoding(self, text: str, add_special_tokens: bool = True) -> Any:
        """As `encode`, but a `tokenizers.Encoding`, which also knows each token's place in the text."""
        if not isinstance(text, str):
            raise RequestError(f"The text to encode must be a string, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text holds a lone surrogate (U+{ord(text[error.start]):04X}), which is not a character. "
                "It was probably cut inside an emoji, or read with the wrong encoding."
            ) from None
        # Unlike `encode`, this lets other threads run meanwhile.
        return self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def encode_as_text(self, text: str) -> list[int]:
        """The ids of `text`, in which any of the `markers` is spelt out with ordinary tokens."""
        return list(self._markerless.encode_batch([text], add_special_tokens=False)[0].ids)

    def decode(self, ids: Iterable[SupportsIndex] | SupportsIndex, skip_special_tokens: bool = False) -> str:
        """The text of `ids`. A model's head is often wider than its vocabulary, and the spare ids give nothing."""
        tokens = [token for token in _as_ints(ids) if self.has_text(token, skip_special_tokens)]
        text: str = self._backend.decode(tokens, skip_special_tokens=False)
        if "\ufffd" in text:
            # A byte-fallback decoder gives up a whole run of bytes for one bad byte, which no stream could reproduce.
            data = b"".join(self.token_bytes(token, first=n == 0) for n, token in enumerate(tokens))
            return data.decode(errors="replace")
        return text

    def has_text(self, token: int, skip_special_tokens: bool = False) -> bool:
        known = 0 <= token < 2**32 and self._backend.id_to_token(token) is not None
        return known and not (skip_special_tokens and token in self._special_ids)

    def is_shown(self, token: int) -> bool:
        """Whether it adds to a reply's text. Special tokens do not, except tags, which some tokenizers flag so."""
        return self.has_text(token, skip_special_tokens=token not in self.tag_tokens)

    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        """What a token that `has_text` adds to the text's UTF-8. The `first` may lose a leading space."""
        alone = self._backend.decode([token], skip_special_tokens=False)
        if "\ufffd" in alone:
            name = self._backend.id_to_token(token)
            if self._byte_level and all(char in _BYTE_OF for char in name):
                return bytes(_BYTE_OF[char] for char in name)
            if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", name):
                return bytes.fromhex(byte[1])
        if first or self._byte_level:
            return alone.encode()
        return self._backend.decode([token, token], skip_special_tokens=False)[len(alone) :].encode()

    def reply_bytes(self, tokens: Sequence[int]) -> bytes:
        """What these add to a reply that has begun. Special tokens and spare ids add nothing."""
        spelt = self._spelt
        for token in set(tokens).difference(spelt):
            spelt[token] = self.token_bytes(token) if self.is_shown(token) else b""
        return b"".join(map(spelt.__getitem__, tokens))

    def spellings(self, size: int) -> list[bytes]:
        """`reply_bytes` of each id below `size`."""
        return [self.token_bytes(token) if self.is_shown(token) else b"" for token in range(size)]

    @cached_property
    def tag_tokens(self) -> dict[int, str]:
        """The tags of thinking and calls that have a token of their own, by id."""
        added = self._backend.get_added_tokens_decoder()
        return {token: entry.content for token, entry in added.items() if entry.content in TAGS}

    @cached_property
    def markers(self) -> dict[int, str]:
        """The added tokens that give a prompt its structure: special ones, and tags that a chat template writes."""
        templates = "".join([*self.chat_templates.values(), *TAGS])
        return {
            token: text
            for token, entry in self._backend.get_added_tokens_decoder().items()
            if len(text := entry.content) > 1
            and not text.isspace()
            and (token in self._special_ids or (text[0] in "<[" and text in templates))
        }

    @cached_property
    def marker_ids(self) -> dict[str, int]:
        return {text: token for token, text in self.markers.items()} if self.available else {}

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """The tokenizer's own end-of-sequence id, if it names one."""
        if not self.available or not (eos := self.special_tokens.get("eos_token")):
            return ()
        token = self._backend.token_to_id(eos)
        return () if token is None else (token,)

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """Spellings by role, such as `eos_token`. Chat templates see these as variables."""
        named = {**self._read_json("special_tokens_map.json"), **self._config}
        spelt = {role: _spelling(named.get(role)) for role in _ROLES}
        return {role: text for role, text in spelt.items() if text}

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """Jinja sources by name. Most checkpoints have only "default", and base models have none."""
        if (self.folder / "chat_template.jinja").exists():
            return {"default": self._read_text("chat_template.jinja")}
        found = self._config.get("chat_template") or self._read_json("chat_template.json").get("chat_template") or []
        if isinstance(found, str):
            return {"default": found}
        try:
            return {entry["name"]: str(entry["template"]) for entry in found}
        except (KeyError, TypeError) as error:
            raise self._damaged("tokenizer_config.json", "chat_template is not text or a list of templates") from error

    @cached_property
    def _config(self) -> dict[str, Any]:
        return self._read_json("tokenizer_config.json")

    @cached_property
    def _added_tokens(self) -> dict[int, dict[str, Any]]:
        try:
            listed = self._config.get("added_tokens_decoder") or {}
            return {int(token): {**entry, "content": str(entry["content"])} for token, entry in listed.items()}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._damaged("tokenizer_config.json", "added_tokens_decoder does not map ids to tokens") from error

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        flagged = [token for token, added in self._backend.get_added_tokens_decoder().items() if added.special]
        return frozenset([*flagged, *map(self._backend.token_to_id, self.special_tokens.values())]) - {None}

    @cached_property
    def _byte_level(self) -> bool:
        return "ByteLevel" in repr(self._backend.decoder)

    @cached_property
    def _backend(self) -> Any:
        if not self.available:
            raise RequestError(f"{self.folder} has no tokenizer files, so it cannot handle text. Pass token ids.")
        backend = self._load_json() if (self.folder / "tokenizer.json").exists() else self._load_with_transformers()
        # A file saved after training may still hold the trainer's length limit.
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _markerless(self) -> Any:
        """A twin that does not look for the markers. It shares the vocabulary, so it is quick to make."""
        from tokenizers import AddedToken, Tokenizer

        backend = self._backend
        twin = Tokenizer(backend.model)
        twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        twin.add_tokens(
            [
                AddedToken(entry.content, special=True) if token in self.markers else entry
                for token, entry in sorted(backend.get_added_tokens_decoder().items())
            ]
        )
        twin.encode_special_tokens = True
        return twin

    def _load_json(self) -> Any:
        import tokenizers

        source = self._read_text("tokenizer.json")
        try:
            backend = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # The library raises plain Exception.
            raise self._damaged("tokenizer.json", error) from error
        # The config may list tokens that the file lacks. A new token gets the next id, so they go in by order.
        for token, entry in sorted(self._added_tokens.items()):
            if backend.id_to_token(token) is None and backend.id_to_token(max(token - 1, 0)) is not None:
                flags = {flag: bool(entry.get(flag)) for flag in ("lstrip", "rstrip", "normalized", "special")}
                backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
        return backend

    def _load_with_transformers(self) -> Any:
        if (self.folder / "vocab.json").exists() and not (self.folder / "merges.txt").exists():
            raise CheckpointError(f"{self.folder} has vocab.json but no merges.txt. Download the model again.")
        from transformers import AutoTokenizer

        try:
            loaded = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False, local_files_only=True)
            return loaded.backend_tokenizer
        except Exception as error:  # Each file format fails in its own way.
            raise CheckpointError(f"The tokenizer in {self.folder} cannot be loaded: {error}") from error

    def _read_text(self, name: str) -> str:
        return read_text(self.folder / name, CheckpointError)

    def _read_json(self, name: str) -> dict[str, Any]:
        if not (self.folder / name).exists():
            return {}
        content = parse_json(self._read_text(name), self.folder / name, CheckpointError)
        if not isinstance(content, dict):
            raise self._damaged(name, "it is not a JSON object")
        return content

    def _damaged(self, name: str, cause: object) -> CheckpointError:
        return CheckpointError(f"{self.folder / name} is damaged ({cause}). Download it again.")


def _spelling(entry: object) -> str | None:
    text = entry.get("content") if isinstance(entry, dict) else entry
    return text if isinstance(text, str) else None


def _as_ints(ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    try:
        tokens = [operator.index(token) for token in (ids if isinstance(ids, Iterable) else [ids])]
    except TypeError as error:
        raise RequestError(f"decode takes a flat list of token ids: {error}.") from None
    if tokens and min(tokens) < 0:
        raise RequestError(f"Token ids cannot be negative, but {min(tokens)} was given.")
    return tokens
