"""Completions as DataFrames. Every other result has its own `to_frame()`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial

import pandas

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion
from qwlab.errors import RequestError
from qwlab.lab.describe import token_text

__all__ = ["replies_frame", "tokens_frame"]


def replies_frame(replies: Sequence[Completion] | Mapping[str, Completion]) -> pandas.DataFrame:
    """A row for each reply, with its counts and timings. A mapping's keys become the index."""
    named = dict(enumerate(replies)) if isinstance(replies, Sequence) else replies
    if not (isinstance(named, Mapping) and named and all(isinstance(reply, Completion) for reply in named.values())):
        raise RequestError("Give a list of Completions, or a dict of them by name.")
    rows = [
        {name: getattr(reply, name) for name in ("text", "finish_reason", "prompt_tokens", "cached_tokens")}
        | {"new_tokens": len(reply.tokens)}
        | {name: math.nan if value is None else value for name, value in asdict(reply.timings).items()}
        for reply in named.values()
    ]
    return pandas.DataFrame(rows, index=list(named))


def tokens_frame(engine: InferenceEngine, reply: Completion) -> pandas.DataFrame:
    """A row for each token of a reply, with its probability and the likeliest tokens in its place."""
    if reply.logprobs is None or reply.top_logprobs is None:
        raise RequestError("This reply has no log-probabilities. Ask for it with logprobs=5, for example.")
    text = partial(token_text, engine)
    rows = [
        (token, text(token), logprob, math.exp(logprob), [(text(id_), math.exp(value)) for id_, value in top.items()])
        for token, logprob, top in zip(reply.tokens, reply.logprobs, reply.top_logprobs, strict=True)
    ]
    return pandas.DataFrame(rows, columns=["token", "text", "logprob", "probability", "likeliest"])
