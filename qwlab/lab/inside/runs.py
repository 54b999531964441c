"""Running a batch for what its probes and scores say."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from qwlab.engine.engine import InferenceEngine
from qwlab.engine.reply.completion import Completion
from qwlab.errors import RequestError
from qwlab.probes import Reading


def run_all(engine: InferenceEngine, items: Iterable[Any], **options: Any) -> list[Completion]:
    options.setdefault("max_new_tokens", 0)
    replies = engine.batch(list(items), progress=False, **options)
    if error := next((reply.error for reply in replies if reply.error), None):
        raise RequestError(error)
    return replies


def reading_of(reply: Completion, kind: str) -> Reading:
    assert reply.probes
    return reply.probes[kind]


def loss_of(reply: Completion, last: int) -> float:
    assert reply.prompt_logprobs
    return -float(np.mean(reply.prompt_logprobs[-last:]))
