"""When a step should speculate, and the drafts for a model with no draft head."""

from qwlab.step import ROUND

# In drafts accepted a round. On an H100 a round costs nearly two plain steps.
FIRST_GAIN, BREAK_EVEN = 2.0, 0.9
WEIGHT = 0.1  # of the latest round in the running mean
RECOVERY = 0.002  # a plain step adds this, so a sequence that gave up tries again about every 45 tokens
WINDOW = 16_384  # tokens that an n-gram is looked for in
NGRAMS = (8, 4, 3)


class Drafter:
    """One run's record of acceptance, and its recent tokens as a string, which Python searches quickly."""

    def __init__(self) -> None:
        self.gain = FIRST_GAIN
        self._recent, self._known = "", 0

    def note(self, accepted: int | None) -> None:
        """A step's outcome: how many drafts were accepted, or None if it had none."""
        if accepted is not None:
            self.gain += WEIGHT * (accepted - self.gain)
        elif self.gain < FIRST_GAIN:
            self.gain += RECOVERY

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
