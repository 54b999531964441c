"""A sequence, and one run of it: from being queued until it finishes and is parked again."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from qwlab.cache.manager import Entry
from qwlab.engine.drafts import Drafter
from qwlab.engine.reply.recorder import Recorder
from qwlab.engine.request.guide import Guide
from qwlab.engine.request.options import Options
from qwlab.errors import QwlabError

_SEEDS = random.SystemRandom()


def new_seed() -> int:
    return _SEEDS.getrandbits(32)


class Sequence:
    def __init__(self, id: int, tokens: list[int]) -> None:
        self.id, self.tokens, self.cache = id, tokens, Entry(tokens)
        self.seed = new_seed()
        self.prompt_length = len(tokens)  # penalties count what follows as generated
        self.delivered = len(tokens)  # the engine runs ahead; the user has seen this many
        self.run: Run | None = None  # the latest


@dataclass(eq=False)
class Run:
    sequence: Sequence
    options: Options
    start: int  # the reply is tokens[start:]
    limit: int  # the most tokens that the sequence may reach
    marks: tuple[int, ...] = ()
    ends_at: Callable[[int], bool] | None = None  # told each token; True if a stop string is complete
    on_finish: Callable[["Run"], None] | None = None
    guide: Guide | None = None
    adapter: int = 0  # its slot
    recorder: Recorder | None = None

    # While it has a seat. A step's row counts only if `stay` has not changed since it was scheduled.
    seat: int | None = None
    stay: int = 0
    seated: bool = False  # the worker has been told
    prompt_end: int = 0  # tokens that the host had at admission, and so sends
    scheduled: int = 0  # tokens run or in flight, as if every draft in flight were accepted
    pages_sent: int = 0
    mask_sent: bytes | None = None
    snapshot_lengths: list[int] = field(default_factory=list)
    drafter: Drafter = field(default_factory=Drafter)

    logprobs: list[float] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top_logprobs: list[dict[int, float]] = field(default_factory=list)
    cached_tokens: int = 0
    finish_reason: str | None = None
    error: QwlabError | None = None
    queued_at: float = field(default_factory=time.perf_counter)
    admitted_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None

    @property
    def scoring(self) -> bool:
        return self.options.prompt_logprobs and len(self.prompt_logprobs) < self.start - 1
