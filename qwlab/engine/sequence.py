"""A sequence, and one run of it: from being queued until it finishes and is parked again."""

import random
import threading
import time
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from qwlab.cache.manager import CacheEntry
from qwlab.engine.drafts import Drafter
from qwlab.engine.reply.recorder import Recorder
from qwlab.engine.request.guide import Guide
from qwlab.engine.request.options import Options
from qwlab.engine.request.places import first_from
from qwlab.step import Image

if TYPE_CHECKING:
    from qwlab.loader.lora import Pairs

_SEEDS = random.SystemRandom()


def new_seed() -> int:
    return _SEEDS.getrandbits(32)


class Adapter(NamedTuple):
    slot: int  # in the worker, from 1
    identity: bytes  # for the cache's key
    pairs: "Pairs"


NO_ADAPTER = Adapter(0, b"", {})


class Sequence:
    """Its tokens are the truth: its cache may be evicted at any time, and computed again from them."""

    def __init__(self, id: int, tokens: list[int]) -> None:
        self.id, self.tokens, self.cache = id, tokens, CacheEntry(tokens)
        self.seed = new_seed()
        self.prompt_length = len(tokens)  # penalties count what follows as generated
        self.delivered = len(tokens)  # the engine runs ahead; the user has seen this many
        self.delivering = threading.Lock()  # an iterator moves `delivered` without the guard
        self.run: Run | None = None  # the latest
        self.hooks: Hashable = ()  # those that its latest step passed through
        self.images: tuple[Image, ...] = ()  # of a caller's own sequence, for each of its runs


@dataclass(eq=False)
class Run:
    """Other threads read it without the guard, so `finish_reason` is set after all that a reply is made from."""

    sequence: Sequence
    options: Options
    start: int  # the reply is tokens[start:]
    limit: int  # the most tokens that the sequence may reach
    marks: tuple[int, ...] = ()  # its `Request`'s, and where its first edit and its first image begin
    remote: bool = False  # as in its `Request`
    ends_at: Callable[[int], bool] | None = None  # told each token; True if a stop string is complete
    on_finish: Callable[["Run"], None] | None = None
    guide: Guide | None = None
    adapter: Adapter = NO_ADAPTER
    recorder: Recorder | None = None
    followers: list["Run"] = field(default_factory=list)  # they join the queue when its prefill is done
    takes_snapshots: bool = True
    hooked: bool = False  # some step of it passed through hooks

    # While it has a seat. A step's row counts only if `epoch` has not changed since it was scheduled.
    seat: int | None = None
    epoch: int = 0  # rises whenever it leaves a seat
    seating_sent: bool = False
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
    error: BaseException | None = None
    queued_at: float = field(default_factory=time.perf_counter)
    admitted_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None

    @property
    def scoring(self) -> bool:
        return self.options.prompt_logprobs and len(self.prompt_logprobs) < self.start - 1

    def next_inspected(self, start: int, kinds: Container[str] | None = None) -> int | None:
        """The first position from `start` on that is to be edited or recorded."""
        recorded = self.recorder.next_position(start, kinds) if self.recorder else None
        if not self.options.edits:
            return recorded
        edited = [edit.positions for edit in self.options.edits if kinds is None or edit.kind in kinds]
        return first_from(start, edited if recorded is None else [*edited, [recorded]])

    @property
    def prefilled(self) -> int:
        """During a prefill, the tokens that it has done; at other times, 0."""
        done = self.sequence.cache.length
        return done if self.seat is not None and done < self.prompt_end else 0
