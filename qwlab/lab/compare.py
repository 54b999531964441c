"""How far two models, or two settings of one, are from each other, over the whole vocabulary."""

import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qwlab.checks import is_list
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine, Prompt
from qwlab.engine.planning import find_model, require_config
from qwlab.engine.request.options import Defaults
from qwlab.errors import RequestError
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.probes import Probe
from qwlab.progress import Bar
from qwlab.report import GIB
from qwlab.settings import SETTINGS

if TYPE_CHECKING:
    from torch import Tensor

WINDOW_BYTES = 2**28  # of logits from one request


@dataclass(frozen=True, repr=False)
class Comparison(Stored):
    """`conditions` are those of a, and `other` describes b. The figures are over all predicted tokens of all texts."""

    other: str
    kl: float  # the mean of KL(a || b), in nats
    top1_agreement: float
    perplexity_a: float
    perplexity_b: float
    texts: Table

    def headline(self) -> str:
        return (
            f"a: {self.conditions.line}.\nb: {self.other}.\nKL(a || b) is {self.kl:.3g} nats a token. The likeliest "
            f"token is the same at {self.top1_agreement:.1%} of positions. Perplexity: {self.perplexity_a:,.3f} and "
            f"{self.perplexity_b:,.3f}."
        )

    def shown(self) -> Table:
        return [row | {name: f"{row[name]:.3g}" for name in ("kl", "largest_kl")} for row in self.texts[:20]]


def compare_models(config_a: Config, config_b: Config, texts: Iterable[Prompt], *, progress: bool = True) -> Comparison:
    """The two are loaded one after the other. Meanwhile the first one's logits wait in a temporary file."""
    import torch

    prompts, vocab_size = _shared_ids(config_a, config_b, texts)
    total = sum(len(ids) - 1 for ids in prompts)
    if (size := 4 * total * vocab_size) > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise RequestError(
            f"The logits of {total:,} tokens take {size / GIB:,.1f} GiB, and {folder} has {free / GIB:,.1f} GiB free. "
            "Give less text, or set TMPDIR."
        )
    lines: list[list[Tensor]] = [[] for _ in prompts]
    with tempfile.TemporaryFile() as file:
        with InferenceEngine(config_a) as engine:
            conditions = Conditions.of(engine)
            for _, logits, _ in _windows(engine, prompts, progress):
                file.write(logits.numpy().data)
        file.seek(0)
        with InferenceEngine(config_b) as engine:
            names = [each.name for each in SETTINGS if getattr(config_a, each.name) != getattr(config_b, each.name)]
            changed = (f", {name.upper()}={getattr(config_b, name)}" for name in names if name != "model_path")
            other = Conditions.of(engine).line + "".join(changed)
            for index, logits, targets in _windows(engine, prompts, progress):
                file.readinto((first := torch.empty_like(logits)).numpy().data)
                lines[index] += map(_compare, first.split(16), logits.split(16), targets.split(16))
    each = [torch.cat(pieces) for pieces in lines]
    rows = [
        {"text": index, "tokens": len(table), **_figures(table), "largest_kl": float(table[:, 0].max())}
        for index, table in enumerate(each)
    ]
    return Comparison(conditions, other, texts=rows, **_figures(torch.cat(each)))


def _shared_ids(config_a: Config, config_b: Config, texts: Iterable[Prompt]) -> tuple[list[list[int]], int]:
    """The texts' ids and the vocabulary's size, which must be the same for both. No weights are read."""
    from qwlab.loader.metadata import read_metadata

    if not (isinstance(texts, str) or is_list(texts)):
        raise RequestError(f"texts must be a list of strings or of lists of ids, not {type(texts).__name__}.")
    given, found = [texts] if isinstance(texts, str) else list(texts), []
    for config in (config_a, config_b):
        require_config(config)
        folder = find_model(config, weights=True)[1]
        metadata = read_metadata(folder, config.quantize)
        tokenizer, size = metadata.tokenizer(folder), metadata.spec.vocab_size
        ids = (tokenizer.encode(text) if isinstance(text, str) else text for text in given)
        found.append(([Defaults(size, (), {}).token_ids(each, "A text") for each in ids], size))
        longest = config.max_sequence_length or metadata.spec.max_positions
        if not given or not all(2 <= len(each) <= longest for each in found[-1][0]):
            raise RequestError(f"compare_models needs texts of 2 to {longest:,} tokens each.")
    if found[0] != found[1]:
        sizes = f"vocabularies have {found[0][1]:,} and {found[1][1]:,} ids"
        cause = sizes if found[0][1] != found[1][1] else "tokenizers give different ids for these texts"
        raise RequestError(f"The two models cannot be compared token by token: their {cause}.")
    return found[0]


def _windows(
    engine: InferenceEngine, prompts: list[list[int]], progress: bool
) -> Iterator[tuple[int, "Tensor", "Tensor"]]:
    """A text's index, the logits at some of its positions, and the tokens that follow those."""
    import torch

    engine.runtime.parser.check_length(max(map(len, prompts)) - 1, 0)
    step = max(WINDOW_BYTES // (4 * engine.runtime.spec.vocab_size) // 64, 1) * 64
    with Bar(desc="Reading", total=sum(len(ids) - 1 for ids in prompts), unit="tok", disable=not progress) as bar:
        for index, ids in enumerate(prompts):
            for start in range(0, len(ids) - 1, step):
                # With the token after it, so that a snapshot is left where the next window starts.
                end = min(start + step, len(ids) - 1)
                tokens = ids[: end + 1] if end < len(ids) - 1 else ids[:end]
                reply = engine.complete(tokens, max_new_tokens=0, probes=Probe("logits", None, slice(start, end)))
                assert reply.probes
                yield (
                    index,
                    torch.from_numpy(reply.probes["logits"].values[:, 0]),
                    torch.tensor(ids[start + 1 : end + 1]),
                )
                bar.update(end - start)


def _compare(a: "Tensor", b: "Tensor", targets: "Tensor") -> "Tensor":
    """[positions, 4]: KL, agreement and both losses. In fp64, since a small KL is a difference of large sums."""
    import torch

    a, b = a.double().log_softmax(-1), b.double().log_softmax(-1)
    losses = (-each.gather(1, targets[:, None])[:, 0] for each in (a, b))
    return torch.stack([(a.exp() * (a - b)).sum(-1), (a.argmax(-1) == b.argmax(-1)).double(), *losses], 1)


def _figures(table: "Tensor") -> dict[str, float]:
    kl, agreement, *losses = table.mean(0).tolist()
    a, b = (math.inf if loss > 700 else math.exp(loss) for loss in losses)
    return {"kl": kl, "top1_agreement": agreement, "perplexity_a": a, "perplexity_b": b}
