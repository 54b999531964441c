"""Counters and histograms in Prometheus's text format. Reading them takes no lock."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator

from qwlab.engine.reply.completion import Timings
from qwlab.engine.request.parser import Requests
from qwlab.engine.sequence import Run

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)

Samples = dict[str, float]  # by what follows the metric's name: a suffix, labels, or nothing


class Histogram:
    def __init__(self) -> None:
        self._counts, self._sum = [0] * (len(BOUNDS_S) + 1), 0.0

    def add(self, seconds: float | None) -> None:
        if seconds is not None:
            self._counts[bisect.bisect_left(BOUNDS_S, seconds)] += 1
            self._sum += seconds

    def samples(self) -> Samples:
        totals = list(itertools.accumulate(self._counts))
        buckets = {f'_bucket{{le="{bound}"}}': n for bound, n in zip((*BOUNDS_S, "+Inf"), totals, strict=True)}
        return {**buckets, "_sum": self._sum, "_count": totals[-1]}


class Metrics:
    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = 0
        self._reasons = dict.fromkeys(("stop", "length", "abort"), 0)
        self._queued, self._first_token, self._per_token, self._total = (Histogram() for _ in range(4))

    def finished(self, run: Run, times: Timings) -> None:
        self._reasons[run.finish_reason or "abort"] += 1
        self.prompt_tokens += run.start if run.admitted_at else 0
        self.cached_tokens += run.cached_tokens
        self._queued.add(times.queued_s)
        self._first_token.add(times.first_token_s)
        self._per_token.add(1 / times.tokens_per_s if times.tokens_per_s else None)
        self._total.add(times.total_s)

    def text(self, requests: Requests) -> str:
        lines = []
        for name, kind, meaning, samples in self._families(requests):
            lines += [f"# HELP qwlab_{name} {meaning}", f"# TYPE qwlab_{name} {kind}"]
            lines += [f"qwlab_{name}{rest} {value}" for rest, value in samples.items()]
        return "\n".join(lines) + "\n"

    def _families(self, requests: Requests) -> Iterator[tuple[str, str, str, Samples]]:
        scheduler, trace = requests.loop.scheduler, requests.loop.trace
        statuses: Samples = {f'{{status="{status}"}}': n for status, n in sorted(self.statuses.items())}
        reasons: Samples = {f'{{reason="{reason}"}}': n for reason, n in self._reasons.items()}
        yield "requests_total", "counter", "HTTP requests by status; 499 means that the client left.", statuses
        yield "sequences_total", "counter", "Finished sequences by reason.", reasons
        yield "prompt_tokens_total", "counter", "Prompt tokens of finished sequences.", {"": self.prompt_tokens}
        yield "cached_tokens_total", "counter", "Those of them that the cache supplied.", {"": self.cached_tokens}
        yield "generated_tokens_total", "counter", "Tokens generated.", {"": self.generated_tokens}
        yield "steps_total", "counter", "Steps of the engine.", {"": trace.count("step")}
        yield "preemptions_total", "counter", "Sequences sent back to the queue.", {"": trace.count("preempt")}
        yield "running_sequences", "gauge", "Sequences that have a seat.", {"": len(scheduler.running)}
        yield "waiting_sequences", "gauge", "Sequences that wait for one.", {"": len(scheduler.waiting)}
        yield "pool_occupancy_ratio", "gauge", "Pages held by running sequences.", {"": scheduler.cache.occupancy}
        yield "queue_seconds", "histogram", "Time until a sequence gets a seat.", self._queued.samples()
        yield "first_token_seconds", "histogram", "Time until its first token.", self._first_token.samples()
        yield "token_seconds", "histogram", "Its mean time for each later token.", self._per_token.samples()
        yield "sequence_seconds", "histogram", "Time until its end.", self._total.samples()
