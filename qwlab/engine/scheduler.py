"""Admission, the token budget and preemption. Decode rows go first; prefills share what is left of a step."""

import logging
import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable
from itertools import islice

from qwlab.cache.key import CacheKey
from qwlab.cache.manager import CacheManager
from qwlab.cache.snapshots import snapshot_lengths
from qwlab.config import Config
from qwlab.engine.drafts import COSTS
from qwlab.engine.request.edits import edits_within
from qwlab.engine.request.guide import Guide
from qwlab.engine.sequence import Run
from qwlab.memory import MemoryPlan, advice_on_seats, prompt_rows
from qwlab.step import CHUNK, MAX_PROMPT_ROWS, MAX_ROW_SNAPSHOTS, OF_THE_STATE, ROUND, Row, Seating, Step

MIXED_PREFILL_TOKENS = 2048  # in whole waves of prefill attention on a large card


class Scheduler:
    def __init__(self, plan: MemoryPlan, config: Config, note: Callable[[str, str], None]) -> None:
        self.cache = CacheManager(plan.pages, plan.page_size, plan.slots, config.prefix_cache, note)
        self.waiting: OrderedDict[Run, None] = OrderedDict()
        self.running: list[Run] = []  # oldest first
        self.weights_version = 0
        self.paused = False  # between reaching the high watermark and falling to the low one
        self.step_size = 0  # tokens in the latest step
        self.guides: list[Guide] = []  # of its rows that sample
        self._step_tokens, self._high, self._low = plan.step_tokens, config.high_watermark, config.low_watermark
        self._graph_tokens, self._has_graphs = plan.graph_tokens, "graphs" in plan.parts
        self._rest_due = False  # the next step does not go on with the prefills that have begun
        self._invariant, self._prompt_rows = plan.invariant, prompt_rows(plan.host)
        self._advice = advice_on_seats(plan, config)  # given once
        self._seats = list(range(plan.seats - 1, -1, -1))
        self._hooks: Hashable = ()  # of the step that is being scheduled
        self._refused: Run | None = None  # found no room; not worth asking again until somebody leaves
        self._note, self._drafting_rows, self._ngrams = note, plan.drafting_rows, plan.speculation == "ngram"
        self.drafting = "auto"  # or "always" or "never", whatever is accepted

    def key_of(self, run: Run) -> CacheKey:
        return CacheKey(self.weights_version, run.adapter.identity, run.options.changes)

    def schedule(self, hooks: Hashable = (), remote: bool | None = None) -> tuple[Step, list[Run]]:
        """The next step, which may have no rows, and the run behind each row.

        The step will pass through `hooks`. With `remote` it takes only the server's runs, or only the others.
        """
        rows: dict[Run, Row] = {}
        self.guides, self._hooks = [], hooks
        resting, self._rest_due = self._rest_due, False
        if self._invariant:  # Decodes and prefills have different kernels, so they take turns.
            self.step_size = 0 if resting else self._add_prefills(rows, remote, False)
            self._rest_due = bool(rows)
            self.step_size = self.step_size or self._add_decodes(rows, remote)
        else:
            self.step_size = self._add_decodes(rows, remote)
            self.step_size += self._add_prefills(rows, remote, resting and bool(rows or self.waiting))
        if not rows:
            return self.schedule(hooks, remote) if resting else (Step([]), [])
        if len(rows) <= self._drafting_rows and self.drafting != "never":
            self._add_drafts(rows)
        if hooks:
            for run in rows:
                run.sequence.hooks, run.sequence.cache.private, run.hooked = hooks, True, True
        self._add_snapshots(rows)
        cache = self.cache
        step = Step(list(rows.values()), cache.page_copies, cache.slot_copies, weights=self.weights_version)
        step.adapted = any(run.adapter.slot for run in rows)
        cache.page_copies, cache.slot_copies = [], []
        return step, list(rows)

    def remove(self, run: Run, *, keep: bool) -> None:
        """Take a run off the queue or out of its seat. Unless `keep`, its cache goes back to the pools."""
        self.waiting.pop(run, None)
        if run.seat is not None:
            self.running.remove(run)
            self._seats.append(run.seat)
            run.seat, run.epoch, self._refused = None, run.epoch + 1, None
            self.cache.park(run.sequence.cache)
        if not keep:
            self.cache.drop(run.sequence.cache)

    def requeue(self, run: Run) -> None:
        """Its tokens stay, and its cache is computed again when its turn comes."""
        self.remove(run, keep=False)
        self.waiting[run] = None
        self.waiting.move_to_end(run, last=False)

    def _add_decodes(self, rows: dict[Run, Row], remote: bool | None) -> int:
        page_size = self.cache.page_size
        for run in self.running:  # Preemption only shortens the part not yet visited. A last token is never run.
            if run.prompt_end <= run.scheduled < run.limit - 1 and remote in (None, run.remote):
                if run.scheduled < run.pages_sent * page_size or self._has_page(run):
                    rows[run] = self._row(run, None)
        return len(rows)

    def _add_prefills(self, rows: dict[Run, Row], remote: bool | None, resting: bool) -> int:
        """Returns their tokens. Beside decode rows they keep to what a graph holds, so that replies keep flowing.

        For the same reason a long prompt rests every other step, which then admits only prompts that fit it whole.
        """
        room = self._step_tokens - len(rows)
        if rows and self._has_graphs:
            room = min(room, max(self._graph_tokens - len(rows), self._graph_tokens // 2), MIXED_PREFILL_TOKENS)
        tokens, short_chunks = 0, self._prompt_rows * (1 + MAX_ROW_SNAPSHOTS)  # that the workspace has room for
        begun = iter([run for run in self.running if run.scheduled < run.prompt_end and remote in (None, run.remote)])
        least = CHUNK if self._invariant else 1
        while room - tokens >= least and short_chunks > MAX_ROW_SNAPSHOTS:
            run = self._admit(remote, room - tokens) if resting else next(begun, None) or self._admit(remote)
            if run is None:
                break
            end = self._prefill_end(run, (room - tokens) // least * least)
            if self._invariant and end < run.prompt_end and end % CHUNK:  # a probe has shifted its later chunks
                run.sequence.cache.private, run.snapshot_lengths = True, []
            tokens += end - run.scheduled
            short_chunks -= 1 + bisect_right(run.snapshot_lengths, end)
            rows[run] = self._row(run, run.sequence.tokens[run.scheduled : end])
            self._rest_due = run.prompt_end - end >= self._step_tokens
        return tokens

    def _has_page(self, run: Run) -> bool:
        entry = run.sequence.cache
        while run.scheduled >= len(entry.pages) * self.cache.page_size and not self.cache.grow(entry):
            self._check_watermarks()
            newest = self.running[-1]
            self._note("preempt", f"sequence {newest.sequence.id}, at {len(newest.sequence.tokens):,} tokens")
            self.requeue(newest)
            if newest is run:
                return False
        return True

    def _check_watermarks(self) -> None:
        occupancy = self.cache.occupancy
        if not self.paused and occupancy >= self._high:
            self.paused = True
            self._note("high_watermark", f"admission stops at {occupancy:.0%}")
        elif self.paused and occupancy <= self._low and occupancy < self._high:
            self.paused = False
            self._note("low_watermark", f"admission resumes at {occupancy:.0%}")

    def _admit(self, remote: bool | None, longest: int | None = None) -> Run | None:
        """The first in the queue or, with `longest`, the first near its front that has no more than this to read."""
        self._check_watermarks()
        run = next(iter(self.waiting), None)
        if longest is not None:
            front = islice(self.waiting, MAX_PROMPT_ROWS)
            run = next((run for run in front if len(run.sequence.tokens) - run.sequence.cache.length <= longest), None)
        if not self._seats and self._advice and len(self.waiting) >= len(self.running) / 2:
            logging.getLogger("qwlab").warning(
                "%d requests are waiting for a seat. %s", len(self.waiting), self._advice
            )
            self._advice = None
        if run is None or run is self._refused or self.paused or not self._seats or remote not in (None, run.remote):
            return None
        entry, length = run.sequence.cache, len(run.sequence.tokens)
        # A cached position has no logits to score, and what other hooks have touched is of no use.
        if run.scoring or self._invariant or (entry.private and run.sequence.hooks != self._hooks):
            self.cache.drop(entry)
        self.cache.rekey(entry, self.key_of(run))
        probed = run.recorder.next_position() if run.recorder else None
        room = run.limit if self._invariant else 0  # so that it is never preempted, and read again by a prefill
        matched = self.cache.admit(entry, reuse=not (run.scoring or self._hooks), most=probed, room=room)
        if matched is None:
            self._refused = run
            return None
        del self.waiting[run]
        self.running.append(run)
        run.seat, run.seating_sent, run.pages_sent, run.mask_sent = self._seats.pop(), False, 0, None
        run.prompt_end, run.scheduled, run.snapshot_lengths = length, entry.length, []
        if self.cache.reuse and self.cache.slot_count and run.takes_snapshots:
            lengths = snapshot_lengths(length, (*run.marks, matched), self.cache.page_size)
            run.snapshot_lengths = [at for at in lengths if at > entry.length]
            self.cache.refresh_snapshots(entry, run.marks)
        if run.admitted_at is None:
            run.admitted_at, run.cached_tokens = time.perf_counter(), min(entry.length, run.start)
        return run

    def _prefill_end(self, run: Run, room: int) -> int:
        end, lengths = min(run.prompt_end, run.scheduled + room), run.snapshot_lengths
        if (at := run.next_inspected(run.scheduled, OF_THE_STATE)) is not None:
            end = min(end, at + 1)
        return min(end, lengths[MAX_ROW_SNAPSHOTS - 1]) if len(lengths) > MAX_ROW_SNAPSHOTS else end

    def _row(self, run: Run, tokens: list[int] | None) -> Row:
        assert run.seat is not None
        sequence = run.sequence
        row = Row(run.seat, run.scheduled, tokens, top_logprobs=run.options.logprobs or 0, chunked=self._invariant)
        run.scheduled += len(tokens) if tokens else 1
        if run.pages_sent < len(sequence.cache.pages):
            self._send_pages(run, row)
        if run.guide and run.scheduled >= run.prompt_end:
            self.guides.append(run.guide)
            if run.guide.mask is not run.mask_sent:
                row.allowed = run.mask_sent = run.guide.mask
        if run.recorder:
            row.probed = run.recorder.within(row.start, run.scheduled)
        if run.options.edits:
            row.edits = edits_within(run.options.edits, row.start, run.scheduled)
        if images := run.options.images:
            row.shift = sum(image.shift for image in images if image.end <= row.start)
            row.images = [image for image in images if row.start < image.end and image.start < run.scheduled]
        if tokens is None:
            return row
        row.sample = run.scheduled == run.prompt_end < run.limit
        if run.scoring:
            row.targets = sequence.tokens[row.start + 1 : min(run.scheduled + 1, run.start)]
        if not run.seating_sent:
            sampling, cut, run.seating_sent = run.options.sampling, sequence.prompt_length, True
            history = sequence.tokens if sampling.adjusts_logits else []
            slot, masked = sequence.cache.slot or 0, run.guide is not None
            row.seating = Seating(sampling, run.limit, slot, history[:cut], history[cut:], masked, run.adapter.slot)
        return row

    def _send_pages(self, run: Run, row: Row) -> None:
        pages, first = run.sequence.cache.pages, row.first_page if row.pages else run.pages_sent
        row.first_page, row.pages, run.pages_sent = first, pages[first:], len(pages)

    def _add_drafts(self, rows: dict[Run, Row]) -> None:
        """If every row is decoding freely, as many drafts as their acceptance pays for."""
        if self._hooks or any(row.tokens or (run.guide and not run.guide.allows_drafts) for run, row in rows.items()):
            return
        for run, row in rows.items():
            if run.next_inspected(row.start) is not None:
                return
        blank, drafts = [0] * (ROUND - 1), {}
        for run, row in rows.items():
            if found := run.drafter.propose(run.sequence.tokens, row.start) if self._ngrams else blank:
                drafts[run] = found

        def speed(count: int) -> float:
            gain = sum(run.drafter.gain(min(count, run.limit - 1 - run.scheduled)) for run in drafts)
            return (len(rows) + gain) / COSTS[count]

        count = ROUND - 1 if self.drafting == "always" else max(COSTS, key=speed)
        if not (drafts and count):
            return
        for run, row in rows.items():
            entry = run.sequence.cache
            while len(entry.pages) * self.cache.page_size < min(row.start + 1 + count, run.limit - 1):
                if not self.cache.grow(entry):
                    return  # a guess is not worth a preemption
                self._send_pages(run, row)
        for run, row in rows.items():
            row.drafts, run.scheduled = drafts.get(run, blank)[:count], row.start + 1 + count
        self.step_size = (1 + count) * len(rows)

    def _add_snapshots(self, rows: dict[Run, Row]) -> None:
        """Last of all, so that no row admitted in this step reads or takes a slot that the step writes."""
        reserved = []
        for run, row in rows.items():
            if not run.snapshot_lengths:
                continue
            due = [length for length in run.snapshot_lengths if length <= run.scheduled]
            del run.snapshot_lengths[: len(due)]
            for length in reversed([] if run.sequence.cache.private else due):  # if slots are short, the deepest
                if found := self.cache.reserve_snapshot(run.sequence.cache, length):
                    row.snapshots = ((length, found[1]), *row.snapshots)
                    reserved.append((*found, length))
        for snapshot in reversed(reserved):
            self.cache.add_snapshot(*snapshot)
