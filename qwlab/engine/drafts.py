"""How many drafts a step should have, and the drafts for a model with no draft head."""

from qwlab.step import ROUND

# What a round of this many drafts costs on an H100, in plain steps.
COSTS = {0: 1.0, 1: 1.36, ROUND - 1: 1.72}
FIRST_RATE = 0.8
WEIGHT = 0.1  # of the latest draft in the running mean
RECOVERY = 0.0007  # a plain step adds this, so a sequence that gave up tries again about every 50 tokens
WINDOW = 16_384  # tokens that an n-gram is looked for in
NGRAMS = (8, 4, 3)


class Drafter:
    """One run's record of acceptance, and its recent tokens as a string, which Python searches quickly."""

    def __init__(self) -> None:
        self.rate = FIRST_RATE  # the chance that a draft is accepted, if those before it were
        self._recent, self._known = "", 0

    def note(self, drafts: int, accepted: int) -> None:
        """A step's outcome. Drafts after the first that was rejected say nothing."""
        for index in range(min(accepted + 1, drafts)):
            self.rate += WEIGHT * ((index < accepted) - self.rate)
        if not drafts and self.rate < FIRST_RATE:
            self.rate += RECOVERY

    def gain(self, drafts: int) -> float:
        """How many of them are likely to be accepted."""
        return sum(self.rate**n for n in range(1, drafts + 1))

    def propose(self, tokens: list[int], position: int) -> list[int] | None:
        """What followed the latest n-gram last time, as drafts after `position`, which may lie beyond `tokens`."""
        fresh = tokens[max(self._known, len(tokens) - WINDOW) :]
        self._recent, self._known = (self._recent + "".join(map(chr, fresh)))[-WINDOW:], len(tokens)
        for n in NGRAMS:
            if (found := self._recent.rfind(self._recent[-n:], 0, -1)) >= 0:
                # A match close to the end runs into the drafts themselves: the text is repeating.
                period, skipped = self._recent[found + n :], position + 1 - len(tokens)
                return [ord(period[(skipped + index) % len(period)]) for index in range(ROUND - 1)]
        return None
