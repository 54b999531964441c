"""The engine in use: many streams, requests that come and go, a long prompt beside chats, and a busy notebook."""

import asyncio
import math
import random
import re
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError, EngineError

SAMPLED = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5}  # as Qwen3.5 recommends
GREEDY = {"temperature": 0}
USUAL = (
    "streams:1x1024+256", "streams:1x1100+16", "streams:4x100+64", "streams:1x8192+64", "streams:1x200000+128",
    "streams:8x1024+256", "streams:32x1024+256", "streams:256x128+256", "clients:4x32", "clients:16x96",
    "clients:64x256", "clients:256x768", "offline:1024", "score:256x512", "book:100000", "busy:200",
)  # fmt: skip

Figures = dict[str, float]
Requests = list[tuple[list[int], int]]  # a prompt, and how many tokens follow it


class Workload(NamedTuple):
    name: str
    measure: Callable[..., Figures]
    sizes: list[int]
    once: bool  # it takes seconds


def streams(engine: InferenceEngine, count: int, length: int, new: int) -> Figures:
    """All at once. The first token's time ends when each has one, and the rate is the total from then on."""
    times = _send(engine, _alike(engine, count, length, new), count, GREEDY)
    first, end = max(each[1] for each in times), max(each[-1] for each in times)
    later = sum(at > first for each in times for at in each)
    return {"first_token_ms": 1000 * (first - times[0][0]), "decode_tokens_per_s": later / (end - first or math.inf)}


def clients(engine: InferenceEngine, count: int, requests: int) -> Figures:
    """Each client sends its next request when its last one has ended."""
    times = _send(engine, _mixed(engine, requests), count, SAMPLED)
    gaps = sorted(after - before for each in times for before, after in pairwise(each[1:]))
    return {
        "tokens_per_s": sum(len(each) - 1 for each in times) / (max(each[-1] for each in times) - times[0][0]),
        "first_token_ms": 1000 * statistics.median(each[1] - each[0] for each in times),
        "gap_p99_ms": 1000 * gaps[len(gaps) * 99 // 100],
    }


def offline(engine: InferenceEngine, requests: int) -> Figures:
    items = [{"prompt": prompt, "max_new_tokens": new} for prompt, new in _mixed(engine, requests)]
    started = time.perf_counter()
    replies = engine.batch(items, progress=False, ignore_eos=True, **SAMPLED)  # type: ignore[arg-type]
    return {"tokens_per_s": sum(len(reply.tokens) for reply in replies) / (time.perf_counter() - started)}


def score(engine: InferenceEngine, count: int, length: int) -> Figures:
    texts, started = [prompt for prompt, _ in _alike(engine, count, length, 0)], time.perf_counter()
    engine.batch(texts, progress=False, max_new_tokens=0, prompt_logprobs=True)
    return {"tokens_per_s": count * length / (time.perf_counter() - started)}


def book(engine: InferenceEngine, length: int) -> Figures:
    """The rate of each of four chats while a long prompt is read. A short fifth request holds it back at first."""
    requests = [*_alike(engine, 4, 200, 400), *_alike(engine, 1, 200, 40), *_alike(engine, 1, length, 2)]
    *chats, _, (sent, read, _) = _send(engine, requests, 5, GREEDY)
    during = sum(sent < at <= read for each in chats for at in each[1:])
    return {"tokens_per_s": during / len(chats) / (read - sent), "first_token_ms": 1000 * (read - sent)}


def busy(engine: InferenceEngine, new: int) -> Figures:
    """One reply in the background while this thread runs plain Python, and how much of its speed that thread keeps."""
    [(prompt, _)], rates = _alike(engine, 1, 100, new), []

    def reply() -> None:
        stream = engine.stream(prompt, max_new_tokens=new, ignore_eos=True, **GREEDY)
        deque(stream, maxlen=0)
        rates.append(stream.completion.timings.tokens_per_s)

    def turns_a_second(background: Callable[[], None]) -> float:
        thread, turns, started = threading.Thread(target=background), 0, time.perf_counter()
        thread.start()
        while thread.is_alive():
            turns += bool([n * n for n in range(1000)])
        return turns / (time.perf_counter() - started)

    share = turns_a_second(reply) / turns_a_second(lambda: time.sleep(0.2))
    if not (rates and rates[0]):
        raise EngineError("The reply in the background failed, or had under two tokens.")
    return {"tokens_per_s": rates[0], "cell_keeps": share}


_FORMS: dict[str, tuple[Callable[..., Figures], str]] = {
    "streams": (streams, "COUNTxPROMPT+NEW"),
    "clients": (clients, "COUNTxREQUESTS"),
    "offline": (offline, "REQUESTS"),
    "score": (score, "COUNTxTOKENS"),
    "book": (book, "TOKENS"),
    "busy": (busy, "NEW"),
}


def parse_workload(text: str) -> Workload:
    name = re.sub(r"[\s,_]", "", text.lower())
    kind, _, numbers = name.partition(":")
    measure, form = _FORMS.get(kind, (None, ""))
    found = re.fullmatch(re.sub("[A-Z]+", "([1-9][0-9]{0,6})", re.escape(form)), numbers)
    if not (measure and found):
        forms = ", ".join(f"{kind}:{form}" for kind, (_, form) in _FORMS.items())
        raise ConfigError(f"{text!r} is not a workload. The forms are {forms}.")
    sizes = list(map(int, found.groups()))
    return Workload(name, measure, sizes, kind not in ("streams", "busy") or math.prod(sizes[:2]) > 30_000)


def _prompt(engine: InferenceEngine, draw: random.Random, length: int) -> list[int]:
    vocab_size = engine.runtime.spec.vocab_size
    return [draw.randrange(1000, 100_000) % vocab_size for _ in range(length)]


def _alike(engine: InferenceEngine, count: int, length: int, new: int) -> Requests:
    draw = random.Random(new)
    return [(_prompt(engine, draw, length), new) for _ in range(count)]


def _mixed(engine: InferenceEngine, count: int) -> Requests:
    """Log-normal lengths, with medians of 400 tokens in and 120 out."""
    draw = random.Random(count)

    def length(median: int, least: int, most: int) -> int:
        return min(max(int(draw.lognormvariate(math.log(median), 0.8)), least), most)

    return [(_prompt(engine, draw, length(400, 20, 4000)), length(120, 8, 600)) for _ in range(count)]


def _send(engine: InferenceEngine, requests: Requests, count: int, options: dict[str, Any]) -> list[list[float]]:
    """Through `async for`, `count` at a time. For each request: when it was sent, then when each of its tokens came."""
    unsent, times = deque(requests), []

    async def client() -> None:
        while unsent:
            prompt, new = unsent.popleft()
            times.append(own := [time.perf_counter()])
            async for piece in engine.stream(prompt, max_new_tokens=new, ignore_eos=True, **options):
                own += [time.perf_counter()] * len(piece.tokens)

    async def all_clients() -> None:
        await asyncio.gather(*(client() for _ in range(count)))

    with ThreadPoolExecutor(1) as pool:  # a notebook's own thread has an event loop already
        try:
            pool.submit(asyncio.run, all_clients()).result()
        finally:
            unsent.clear()
    return times
