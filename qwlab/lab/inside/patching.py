"""Activation patching: which parts of a clean run, written into a corrupted one, bring the clean answer back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine, Messages, Prompt
from qwlab.engine.request.places import read_layers
from qwlab.errors import RequestError
from qwlab.lab.describe import token_text
from qwlab.lab.inside.runs import reading_of, run_all
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.probes import WRITABLE, Layers, Patch, Positions, Probe, Reading

SHOWN = 10


@dataclass(frozen=True, repr=False)
class Patching(Stored):
    """A row's `difference` is the answer's logit less the foil's. `recovered` is 0 at `corrupted` and 1 at `clean`."""

    part: str  # the kind that was patched
    over: str
    answer: str
    foil: str
    clean: float
    corrupted: float
    patches: Table

    def headline(self) -> str:
        return (
            f"{self.conditions.line}.\nThe logit of {self.answer!r} less that of {self.foil!r} is {self.clean:.2f} "
            f"when clean and {self.corrupted:.2f} when corrupted.\n"
            f"The strongest of {len(self.patches):,} {self.part} patches:"
        )

    def shown(self) -> Table:
        return sorted(self.patches, key=lambda row: -abs(row["recovered"]))[:SHOWN]


def sweep_patching(
    engine: InferenceEngine,
    clean: Prompt | Messages,
    corrupted: Prompt | Messages,
    answer: str | int | None = None,
    foil: str | int | None = None,
    *,
    kind: str | None = None,
    over: str = "positions",
    layers: Layers = None,
    positions: Positions | None = None,
    **options: Any,
) -> Patching:
    """Patch each layer at each position, or with `over="heads"` each head at all those positions, in one batch.

    `answer` and `foil` are one token each; by default the likeliest after the clean prompt, and the likeliest other one
    after the corrupted prompt. `kind` is by default "hidden" or "heads", and `positions` start where the prompts part.
    The options, such as `adapter` or `thinking`, are those of every request.
    """
    kinds = {"positions": WRITABLE, "heads": ("heads", "recurrent")}.get(over, ())
    if (kind := kind or ("heads" if over == "heads" else "hidden")) not in kinds:
        raise RequestError(
            f'A sweep is over "positions", of the kinds {", ".join(WRITABLE)}, or over "heads", of the kinds heads and '
            f"recurrent; got over={over!r:.20} and kind={kind!r:.20}."
        )
    if taken := options.keys() & {"steer", "probes", "max_new_tokens"}:
        raise RequestError(f"sweep_patching sets {min(taken)} itself.")
    runtime = engine.runtime
    good, bad = (runtime.parser.read(prompt, options | {"max_new_tokens": 0}).tokens for prompt in (clean, corrupted))
    if len(good) != len(bad) or good == bad:
        raise RequestError(
            f"The prompts must differ, and be equally long so that positions match; they have {len(good):,} and "
            f"{len(bad):,} tokens."
        )
    if positions is None:
        positions = slice(next(at for at, token in enumerate(good) if token != bad[at]), None)
    given = [None if each is None else _one_token(engine, each) for each in (answer, foil)]
    # Attention and delta-net heads differ in shape, so each kind of mixer has a probe of its own.
    chosen = read_layers(layers, "hidden" if kind == "heads" else kind, runtime.spec, "sweep_patching")
    mixers = {layer: runtime.spec.blocks[layer].mixer for layer in chosen}
    names = sorted({*mixers.values()})
    probes = [Probe(kind, [at for at in chosen if mixers[at] == name], positions, name=name) for name in names]

    adapter = options.get("adapter")
    runtime.parser.read(good, {"probes": probes, "max_new_tokens": 0})  # a batch would run its other item first
    runs = run_all(engine, [(good, {"probes": ["logits", *probes]}), (bad, {"probes": "logits"})], adapter=adapter)
    high, low = (reading_of(run, "logits").values[0, 0] for run in runs)
    right = int(high.argmax()) if given[0] is None else given[0]
    wrong = next(int(token) for token in (-low).argsort() if token != right) if given[1] is None else given[1]
    best, worst = float(high[right] - high[wrong]), float(low[right] - low[wrong])
    if best == worst:
        raise RequestError("The answer leads the foil by as much after either prompt, so there is nothing to recover.")

    cells = [cell for name in names for cell in _cells(engine, reading_of(runs[0], name), over)]
    cells.sort(key=lambda cell: cell[0]["layer"])
    items = ((bad, {"steer": patch}) for _, patch in cells)
    replies = run_all(engine, items, probes=Probe("logits", ids=[right, wrong]), adapter=adapter)
    rows = []
    for (place, _), reply in zip(cells, replies, strict=True):
        first, second = reading_of(reply, "logits").values[0, 0].tolist()
        effect = {"difference": first - second, "recovered": (first - second - worst) / (best - worst)}
        rows.append(place | {"mixer": mixers[place["layer"]]} | effect)
    texts = token_text(engine, right), token_text(engine, wrong)
    return Patching(Conditions.of(engine), kind, over, *texts, best, worst, rows)


def _cells(engine: InferenceEngine, reading: Reading, over: str) -> Iterator[tuple[dict[str, Any], Patch]]:
    if over == "heads":
        for head in range(reading.values.shape[2]):
            yield from (({"layer": layer, "head": head}, Patch(reading, layer, head)) for layer in reading.layers)
        return
    for position, token in zip(reading.positions, reading.tokens, strict=True):
        part, place = reading.at(position), {"position": position, "token": token_text(engine, token)}
        yield from (({"layer": layer} | place, Patch(part, layer)) for layer in reading.layers)


def _one_token(engine: InferenceEngine, given: str | int) -> int:
    if not isinstance(given, str):
        return whole("The id of an answer or a foil", given, 0, engine.runtime.spec.vocab_size - 1)
    if len(ids := engine.tokenizer.encode(given, add_special_tokens=False)) != 1:
        pieces = [token_text(engine, token) for token in ids]
        raise RequestError(f"An answer or a foil must be one token, and {given!r:.40} is {pieces!r:.80}.")
    return ids[0]
