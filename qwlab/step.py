"""What the host and a worker say to each other. Plain Python values: the host never sees a tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

CHUNK = 64  # tokens of a long row that the delta scan and attention take at once
MAX_ROW_SNAPSHOTS = 4
# Each prefill, and each snapshot in it, ends a chunk early. The workspace is planned for as many short chunks as this
# many prefills could need, so prefills with fewer snapshots leave room for more of them.
MAX_PROMPT_ROWS = 64
ROUND = 4  # tokens of a row in a speculative step: at most its last one and three drafts
SCORE_SLICE = 128  # tokens whose logits exist at once while scoring
MAX_STOP_IDS = 32
MAX_TOP_LOGPROBS = 64


@dataclass(frozen=True)
class SamplingParams:
    """How a token is chosen. The noise is a function of the seed and the position alone."""

    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    stop_ids: tuple[int, ...] = ()

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.logit_bias or self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


@dataclass(frozen=True)
class Seating:
    """Sent with a sequence's first row in a seat."""

    sampling: SamplingParams
    limit: int  # the seat halts once the sequence has this many tokens
    slot: int
    prompt: list[int]  # these two are the history that penalties count; empty when there are none
    generated: list[int]
    masked: bool = False  # its rows may carry `allowed`
    adapter: int = 0  # its slot, from 1


class ProbeSpec(NamedTuple):
    """A checked `Probe`, less its positions. The engine has one kind of its own, "scores"."""

    kind: str
    layers: tuple[int, ...]
    name: str
    top: int = 0  # of the lens, or of features
    bins: range = range(0)  # of attention: their first positions. One more takes all the other tokens.
    ids: tuple[int, ...] = ()  # of logits: the only ones to keep. Of scores: a target for each position.
    encoder: bytes = b""  # of features: its digest


ProbePositions = Mapping[ProbeSpec, Sequence[int]]  # each one's positions, in order
OF_THE_STATE = ("state", "recurrent")  # these kinds can be read or written only where a row ends


class Encoder(NamedTuple):
    """Of a features probe, in fp32 numpy arrays."""

    weight: Any  # [features, hidden]
    bias: Any  # [features]
    threshold: Any  # [features]


class Edit(NamedTuple):
    """A checked edit."""

    action: str  # add, project, mask or write
    kind: str  # what it changes, by the name of the probe that reads it
    layers: tuple[int, ...]
    values: Any  # fp32 numpy [positions, layers, ...], where an axis of length 1 stands for all
    heads: tuple[int, ...] = ()  # those that `values` has, if the kind has heads
    positions: Sequence[int] = ()  # in order
    digest: bytes = b""


@dataclass(frozen=True)
class Image:
    """A picture in a prompt. It has a token for each place of a grid, row by row."""

    start: int  # the index of its first token
    rows: int
    columns: int
    digest: bytes = field(repr=False)  # of its pixels and its shape
    pixels: Any = field(repr=False, compare=False)  # uint8 numpy [height, width, 3], as the tower takes them

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def span(self) -> range:
        return range(self.start, self.end)

    @property
    def shift(self) -> int:
        """What it adds to the rotary position of each later token, since it spans only as many as its longer side."""
        return max(self.rows, self.columns) - self.rows * self.columns


@dataclass(slots=True)
class Row:
    """One sequence's share of a step."""

    seat: int
    start: int  # the first token's position; with `tokens` None it is only an upper bound, and the seat knows
    tokens: list[int] | None  # None: continue from the seat's own last output
    sample: bool = True  # False in the middle of a prompt
    seating: Seating | None = None
    first_page: int = 0  # where `pages` go in the seat's page table
    pages: list[int] | None = None
    snapshots: tuple[tuple[int, int], ...] = ()  # (length, slot): keep the state as it is after that many tokens
    targets: list[int] | None = None  # report the log-probability of targets[i] after tokens[i]
    top_logprobs: int = 0
    # A little-endian bit for each id that may be chosen, in force until the next one. Empty allows every id.
    allowed: bytes | None = None
    # Guesses at what follows the seat's last output; the draft head replaces them. A step's rows all have as many.
    drafts: list[int] | None = None
    chunked: bool = False  # a prefill even if it has one token
    edits: Sequence[Edit] = ()  # these two as far as they lie within this row, whose `start` is then exact
    probed: ProbePositions | None = None
    images: Sequence[Image] = ()  # those with tokens in this row
    shift: int = 0  # the sum of the shifts of those before it

    @property
    def n(self) -> int:
        return len(self.tokens) if self.tokens else 1 + len(self.drafts or ())


@dataclass(slots=True)
class Step:
    """Copies to make first, in order, as (source, destination); then rows, decodes before prefills."""

    rows: list[Row]
    page_copies: list[tuple[int, int]] = field(default_factory=list)
    slot_copies: list[tuple[int, int]] = field(default_factory=list)
    adapted: bool = False  # some row's seat has an adapter
    weights: int = 0  # their version, as in a `CacheKey`


@dataclass(slots=True)
class RowResult:
    tokens: list[int]  # empty in the middle of a prompt, and from a seat that had halted
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None = None
    target_logprobs: list[float] | None = None
    failed: bool = False  # the logits were not finite
    target_top_logprobs: list[dict[int, float]] | None = None
    readings: tuple[tuple[str, tuple[Any, ...]], ...] = ()  # a probe's name, and numpy arrays for its next positions


@dataclass(slots=True)
class Result:
    rows: list[RowResult]
    device_ms: float
    graphed: bool
    experts: tuple[int, int] = (0, 0)  # while offloading: how many were wanted, and how many fetched


class Problem(NamedTuple):
    """Why a worker cannot run a step."""

    state: str  # "stalled" if it may yet go on, or "failed"
    message: str
