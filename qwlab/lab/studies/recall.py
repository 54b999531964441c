"""Can a model find a fact that was planted in a long text?"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from qwlab.checks import real, whole
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import RequestError
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.lab.texts import filler


@dataclass(frozen=True, repr=False)
class Recall(Stored):
    control: float  # the answer's log-probability in the shortest text, with no fact in it
    trials: Table

    def headline(self) -> str:
        return f"{self.conditions.line}.\nWith no fact in the text, the answer's log-probability is {self.control:.2f}."


def find_fact(
    engine: InferenceEngine,
    lengths: Iterable[int],
    depths: Iterable[float] = (0, 0.5, 1),
    *,
    fact: str = " The key to the attic is kept in the green teapot. ",
    question: str = "\n\nThe key to the attic is kept in the",
    answer: str = " green teapot",
) -> Recall:
    """Plant `fact` at each depth (0 is the start) of a text of each length, and score `answer` after `question`."""
    planted, asked, wanted = (engine.tokenizer.encode(s, add_special_tokens=False) for s in (fact, question, answer))
    extra = len(planted) + len(asked) + len(wanted)
    lengths = sorted({whole("A length", length, extra + 1) for length in lengths})
    depths = sorted({real("A depth", depth, 0, 1) for depth in depths})
    if not (lengths and depths and wanted):
        raise RequestError("find_fact needs a length, a depth and an answer.")
    engine.runtime.parser.check_length(lengths[-1], 0)

    def score(text: list[int]) -> float:
        return float(engine.score(text + asked + wanted)[-len(wanted) :].sum())

    trials = []
    for length, depth in itertools.product(lengths, depths):
        text = filler(engine, length - extra)
        cut = round(depth * len(text))
        trials.append({"length": length, "depth": depth, "logprob": score(text[:cut] + planted + text[cut:])})
    return Recall(Conditions.of(engine), score(filler(engine, lengths[0] - extra)), trials)
