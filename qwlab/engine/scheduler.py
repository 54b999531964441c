"""Admission, the token budget and preemption. Decode rows go first; prefills share what is left of a step."""

import time
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable

from qwlab.cache.key import CacheKey
from qwlab.cache.manager import CacheManager
from qwlab.cache.prefix import snapshot_lengths
from qwlab.config import Config
from qwlab.engine.drafts import BREAK_EVEN
from qwlab.engine.request.edits import edits_within
from qwlab.engine.request.guide import Guide
from qwlab.engine.sequence import Run
from qwlab.memory import MemoryPlan
from qwlab.step import MAX_PROMPT_ROWS, MAX_ROW_SNAPSHOTS, OF_THE_STATE, ROUND, Row, Seating, Step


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
        page_size, self.guides, self._hooks = self.cache.page_size, [], hooks
        for run in self.running:  # Preemption only shortens the part not yet visited. A last token is never run.
            if run.prompt_end <= run.scheduled < run.limit - 1 and remote in (None, run.remote):
                if run.scheduled < run.pages_sent * page_size or self._has_page(run):
                    rows[run] = self._row(run, None)
        room = self._step_tokens - len(rows)
        short_chunks = MAX_PROMPT_ROWS * (1 + MAX_ROW_SNAPSHOTS)  # that the workspace has room for
        begun = (run for run in list(self.running) if run.scheduled < run.prompt_end and remote in (None, run.remote))
        while room > 0 and short_chunks > MAX_ROW_SNAPSHOTS and (prefill := next(begun, None) or self._admit(remote)):
            end = self._prefill_end(prefill, room)
            room -= end - prefill.scheduled
            short_chunks -= 1 + bisect_right(prefill.snapshot_lengths, end)
            rows[prefill] = self._row(prefill, prefill.sequence.tokens[prefill.scheduled : end])
        self.step_size = self._step_tokens - room
        if not rows:
            return Step([]), []
        if len(rows) <= self._drafting_rows and self.drafting != "never":
            self._add_drafts(rows)
        if hooks:
            for run in rows:
                run.sequence.hooks, run.sequence.cache.private, run.hooked = hooks, True, True
        self._add_snapshots(rows)
        cache = self.cache
        step = Step(list(rows.values()), cache.page_copies, cache.slot_copies)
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

    def _admit(self, remote: bool | None) -> Run | None:
        self._check_watermarks()
        run = next(iter(self.waiting), None)
        if run is None or run is self._refused or self.paused or not self._seats or remote not in (None, run.remote):
            return None
        entry, length = run.sequence.cache, len(run.sequence.tokens)
        # A cached position has no logits to score, and what other hooks have touched is of no use.
        if run.scoring or (entry.private and run.sequence.hooks != self._hooks):
            self.cache.drop(entry)
        self.cache.rekey(entry, self.key_of(run))
        probed = run.recorder.next_position() if run.recorder else None
        matched = self.cache.admit(entry, reuse=not (run.scoring or self._hooks), most=probed)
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
        row = Row(run.seat, run.scheduled, tokens, top_logprobs=run.options.logprobs or 0)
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
        """If every row is decoding freely, and enough of their drafts are likely to be accepted."""
        if self._hooks or any(row.tokens or run.guide for run, row in rows.items()):
            return
        for run, row in rows.items():
            if run.next_inspected(row.start) is not None:
                return
        blank, drafts, gain = [0] * (ROUND - 1), {}, 0.0
        for run, row in rows.items():
            if found := run.drafter.propose(run.sequence.tokens, row.start) if self._ngrams else blank:
                drafts[run], gain = found, gain + min(run.drafter.gain, run.limit - 1 - run.scheduled)
        if not drafts or (self.drafting == "auto" and gain < BREAK_EVEN * len(rows)):
            return
        for run, row in rows.items():
            entry = run.sequence.cache
            while len(entry.pages) * self.cache.page_size < min(row.start + ROUND, run.limit - 1):
                if not self.cache.grow(entry):
                    return  # a guess is not worth a preemption
                self._send_pages(run, row)
        for run, row in rows.items():
            row.drafts, run.scheduled = drafts.get(run, blank), row.start + ROUND
        self.step_size = ROUND * len(rows)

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
