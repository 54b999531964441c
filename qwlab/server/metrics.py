"""The server's metrics, for Prometheus. Reading them never waits for a step."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from qwlab.engine.reply.completion import timings
from qwlab.engine.runtime import Runtime
from qwlab.engine.sequence import Run

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)


class Metrics(Collector):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._registry = runtime, CollectorRegistry()
        self._registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"qwlab_{name}", meaning, labels, registry=self._registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"qwlab_{name}_seconds", meaning, buckets=BOUNDS_S, registry=self._registry)

        self.requests = counter("requests", "HTTP requests by status; 499 means that the client left.", "status")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self._sequences = counter("sequences", "Finished sequences by reason.", "reason")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens of finished sequences.")
        self._cached_tokens = counter("cached_tokens", "Those of them that the cache supplied.")
        self._queued = histogram("queue", "Time until a sequence gets a seat.")
        self._first_token = histogram("first_token", "Time until its first token.")
        self._per_token = histogram("token", "Its mean time for each later token.")
        self._total = histogram("sequence", "Time until its end.")
        for reason in ("stop", "length", "abort"):
            self._sequences.labels(reason)

    def finished(self, run: Run) -> None:
        times = timings(run)
        self._sequences.labels(run.finish_reason).inc()
        self._prompt_tokens.inc(run.start if run.admitted_at else 0)
        self._cached_tokens.inc(run.cached_tokens)
        self._queued.observe(times.queued_s)
        self._total.observe(times.total_s)
        if times.first_token_s is not None:
            self._first_token.observe(times.first_token_s)
        if times.tokens_per_s:
            self._per_token.observe(1 / times.tokens_per_s)

    def collect(self) -> Iterator[Metric]:
        """What the engine counts by itself."""
        scheduler, trace = self._runtime.loop.scheduler, self._runtime.trace
        yield CounterMetricFamily("qwlab_steps", "Steps of the engine.", trace.count("step"))
        yield CounterMetricFamily("qwlab_preemptions", "Sequences sent back to the queue.", trace.count("preempt"))
        yield GaugeMetricFamily("qwlab_running_sequences", "Sequences that have a seat.", len(scheduler.running))
        yield GaugeMetricFamily("qwlab_waiting_sequences", "Sequences that wait for one.", len(scheduler.waiting))
        yield GaugeMetricFamily("qwlab_pool_occupancy_ratio", "Pages of running sequences.", scheduler.cache.occupancy)

    def text(self) -> bytes:
        return generate_latest(self._registry)
