"""A worker with no tensors, for thousands of random schedules.

Its next token is a hash of all that a real model would read: every key through the seat's page table, and the state in
its slot. A wrong page, a stale slot or a missed copy therefore changes the tokens, which `expected` gives from scratch.
"""

from types import SimpleNamespace

from qwlab.step import Result, Row, RowResult


def choose(keys, state, seed, vocab_size):
    return hash((tuple(keys), state, seed)) % vocab_size


def expected(tokens, count, *, hybrid, vocab_size, seed=0, stop_ids=()):
    chain, reply = [0], []
    for token in tokens:
        chain.append(hash((chain[-1], token)))
    while len(reply) < count and not (reply and reply[-1] in stop_ids):
        reply.append(choose(chain[1:], chain[-1] if hybrid else 0, seed, vocab_size))
        chain.append(hash((chain[-1], reply[-1])))
    return reply


class FakeWorker:
    on_gpu, graph_count, description = False, 0, "cpu"
    ops = SimpleNamespace(name="fake")

    def __init__(self, spec, plan):
        self.spec, self.plan, self.device_parts = spec, plan, {"cpu": plan.parts}
        self.pages = [[-1] * plan.page_size for _ in range(plan.pages)]
        self.states, self.seats = [-1] * plan.slots, {}
        self.script = {}  # position -> the token that the model prefers there

    def hooks(self):
        return ()

    def weight_edits(self):
        return 0

    def problem(self):
        return None

    def abandon(self):
        pass

    def submit(self, step, eager=None):
        assert sum(row.n for row in step.rows) <= self.plan.step_tokens
        assert len({row.seat for row in step.rows}) == len(step.rows)
        for source, destination in step.page_copies:
            self.pages[destination] = list(self.pages[source])
        for source, destination in step.slot_copies:
            self.states[destination] = self.states[source]
        # A device runs the rows at once, so no order among them may be relied on.
        return Result([self._run(row) for row in reversed(step.rows)][::-1], 0.0, False)

    def collect(self, pending):
        return pending

    def close(self):
        pass

    def _run(self, row):
        result = self._advance(row)
        for draft in row.drafts or ():
            if result.tokens[-1:] != [draft] or self.seats[row.seat].halted:
                break
            result.tokens += self._advance(Row(row.seat, 0, None)).tokens
            result.logprobs.append(0.0)
        return result

    def _advance(self, row):
        if row.seating:
            self.seats[row.seat] = SimpleNamespace(seating=row.seating, table=[], halted=False, allowed=b"")
        seat, size, hybrid = self.seats[row.seat], self.plan.page_size, self.plan.slots
        sampling, slot = seat.seating.sampling, seat.seating.slot
        seat.table[row.first_page : row.first_page + len(row.pages or ())] = row.pages or ()
        if row.allowed is not None:
            assert seat.seating.masked
            seat.allowed = row.allowed
        if row.tokens is None and seat.halted:
            return RowResult([], [])
        start, tokens = (seat.position, [seat.token]) if row.tokens is None else (row.start, row.tokens)
        keys = [self.pages[seat.table[at // size]][at % size] for at in range(start)]
        state = self.states[slot] if hybrid and start else 0
        for at, token in enumerate(tokens, start):
            keys.append(hash((keys[-1] if keys else 0, token)))
            self.pages[seat.table[at // size]][at % size] = keys[-1]
            if hybrid:
                state = self.states[slot] = hash((state, token))
                if (snapshot := dict(row.snapshots).get(at + 1)) is not None:
                    self.states[snapshot] = state
        if not row.sample:
            return RowResult([], [])
        seed = sampling.seed if sampling.temperature else 0
        seat.position, seat.token = len(keys), choose(keys, state, seed, self.spec.vocab_size)
        seat.token = self.script.get(seat.position, seat.token)
        if seat.allowed and not (bits := int.from_bytes(seat.allowed, "little")) >> seat.token & 1:
            ids = [token for token in range(self.spec.vocab_size) if bits >> token & 1]
            seat.token = ids[choose(keys, state, seed, len(ids))]
        seat.halted = seat.token in sampling.stop_ids or seat.position + 1 >= seat.seating.limit
        return RowResult([seat.token], [0.0])


class IdleWorker(FakeWorker):
    """Does as little as it can, so that what is left is the host's work."""

    def __init__(self, spec, plan):
        self.spec, self.plan, self.device_parts, self.steps = spec, plan, {"cpu": plan.parts}, 0

    def submit(self, step, eager=None):
        self.steps += 1
        token, nothing = RowResult([65 + self.steps % 26], [0.0]), RowResult([], [])
        return Result([token if row.sample else nothing for row in step.rows], 0.0, False)
