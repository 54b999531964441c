"""A request's keyword options and token ids, checked at the door."""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qwlab.checks import flag, is_list, real, whole
from qwlab.engine.request.edits import CheckedEdit
from qwlab.engine.request.guide import Rules
from qwlab.engine.request.inspection import CheckedProbe
from qwlab.errors import RequestError
from qwlab.step import MAX_STOP_IDS, MAX_TOP_LOGPROBS, Edit, Image, ProbePositions, SamplingParams
from qwlab.text.grammar import read_schema
from qwlab.text.patterns import choices_grammar, regex_grammar

DEFAULT_NEW_TOKENS = 4096
_RANGES = {
    "temperature": (0.0, 1e4),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (1e-3, 1e3),
    "presence_penalty": (-100.0, 100.0),
    "frequency_penalty": (-100.0, 100.0),
}
_FROM_CHECKPOINT = (*_RANGES, "top_k", "max_new_tokens")
OPTIONS = (
    *_FROM_CHECKPOINT,
    "seed",
    "logit_bias",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "logprobs",
    "prompt_logprobs",
    "thinking_budget",
    "json_schema",
    "choices",
    "regex",
    "min_new_tokens",
    "adapter",
    "probes",
    "steer",
)


@dataclass(frozen=True)
class Options:
    sampling: SamplingParams
    max_new_tokens: int
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    prompt_logprobs: bool = False
    thinking_budget: int | None = None
    json_schema: dict[str, Any] | None = None
    pattern: str | None = None  # the grammar of `choices` or `regex`
    min_new_tokens: int = 0
    rules: Rules | None = None  # those four and the choice of tools, compiled for a prompt
    adapter: str | None = None
    probes: tuple[CheckedProbe, ...] = ()
    probed: ProbePositions | None = None  # those, placed on a prompt
    steer: tuple[CheckedEdit, ...] = ()
    edits: tuple[Edit, ...] = ()  # those, placed on a prompt
    images: tuple[Image, ...] = ()  # of the prompt

    @property
    def reads_text(self) -> bool:
        return (self.json_schema, self.pattern, self.thinking_budget) != (None, None, None)

    @property
    def changes(self) -> tuple[tuple[int, bytes], ...]:
        """For the cache's key."""
        edits = [(edit.positions[0], edit.digest) for edit in self.edits]
        return tuple(sorted(edits + [(image.start, image.digest) for image in self.images]))


@dataclass(frozen=True)
class Defaults:
    """What the checkpoint says about requests."""

    vocab_size: int
    stop_ids: tuple[int, ...]
    generation: Mapping[str, Any]

    def options(self, given: Mapping[str, Any], seed: int) -> Options:
        """An option of None is one not given. `seed` serves if none is."""
        given = {name: value for name, value in given.items() if value is not None}
        values = {name: self.generation[name] for name in _FROM_CHECKPOINT if self.generation.get(name) is not None}
        if not self.generation.get("do_sample", "temperature" in values):
            values["temperature"] = float(any(name in given for name in ("top_k", "top_p", "min_p")))
        values |= given

        reals: dict[str, Any] = {name: real(name, values[name], *_RANGES[name]) for name in _RANGES if name in values}
        if reals.get("temperature", 1) < 1e-5:
            reals["temperature"] = 0.0
        top_k = whole("top_k", values.get("top_k", 0), -1)
        stop_ids = self.token_ids(values.get("stop_token_ids", ()), "stop_token_ids")
        stop_ids += [] if flag("ignore_eos", values.get("ignore_eos", False)) else self.stop_ids
        if len(set(stop_ids)) > MAX_STOP_IDS:
            raise RequestError(f"There can be at most {MAX_STOP_IDS} stop ids, the model's own included.")
        seed = whole("seed", values.get("seed", seed), -(2**63), 2**64)
        sampling = SamplingParams(
            top_k=top_k if 0 < top_k < self.vocab_size else 0,
            seed=(seed ^ seed >> 32) % 2**32,
            logit_bias=self._bias(values.get("logit_bias", {})),
            stop_ids=tuple(sorted(set(stop_ids))),
            **reals,
        )
        logprobs = values.get("logprobs")
        if type(logprobs).__name__.startswith("bool"):  # Python's or numpy's
            logprobs = 0 if logprobs else None
        if len(forms := [name for name in ("json_schema", "choices", "regex") if name in values]) > 1:
            raise RequestError(f"A reply can have only one form. Give {' or '.join(forms)}, not both.")
        pattern = choices_grammar(values["choices"]) if "choices" in values else None
        most = whole("max_new_tokens", values.get("max_new_tokens", DEFAULT_NEW_TOKENS), 0)
        if (least := whole("min_new_tokens", values.get("min_new_tokens", 0), 0)) > most:
            raise RequestError(f"min_new_tokens is {least:,}, which is more than max_new_tokens, {most:,}.")
        return Options(
            sampling,
            most,
            _stops(values.get("stop", ())),
            None if logprobs is None else whole("logprobs", logprobs, 0, min(MAX_TOP_LOGPROBS, self.vocab_size)),
            flag("prompt_logprobs", values.get("prompt_logprobs", False)),
            whole("thinking_budget", values["thinking_budget"], 0) if "thinking_budget" in values else None,
            read_schema(values["json_schema"]) if "json_schema" in values else None,
            regex_grammar(values["regex"]) if "regex" in values else pattern,
            least if sampling.stop_ids else 0,
            adapter=values.get("adapter"),
        )

    def token_ids(self, ids: Any, name: str) -> list[int]:
        """A list of our own, from any flat run of whole numbers: a list, an array or a tensor."""
        if not is_list(ids):
            hint = " Use engine.tokenizer.encode(text)." if isinstance(ids, str) else ""
            raise RequestError(f"{name} must be a list of token ids, not {type(ids).__name__}.{hint}")
        try:
            tokens = list(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
        except TypeError as error:
            raise RequestError(f"{name} must be a flat list of token ids: {error}.") from None
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
            bad = next(token for token in tokens if not 0 <= token < self.vocab_size)
            raise RequestError(f"{name} has the id {bad}, outside the vocabulary of 0 to {self.vocab_size - 1}.")
        return tokens

    def _bias(self, bias: Any) -> tuple[tuple[int, float], ...]:
        if not isinstance(bias, Mapping):
            raise RequestError("logit_bias must map token ids to numbers.")
        keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key for key in bias]
        ids = self.token_ids(keys, "logit_bias")
        amounts = (real("a value of logit_bias", amount, -math.inf, 1e9) for amount in bias.values())
        # Minus infinity bans a token. It is kept finite, so that banning them all still leaves a defined choice.
        return tuple((token, max(amount, -1e9)) for token, amount in zip(ids, amounts, strict=True))


def _stops(stop: Any) -> tuple[str, ...]:
    stops = tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    if not all(isinstance(text, str) and text for text in stops):
        raise RequestError(f"stop must be a string or a list of strings, none of them empty; got {stop!r:.80}.")
    return stops
