"""Trying two ranks without two cards: settings for whatever this machine has, and a plan for cards that it lacks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from qwlab.checks import whole
from qwlab.config import Config
from qwlab.engine.engine import InferenceEngine
from qwlab.engine.planning import plan_for, require_config
from qwlab.errors import RequestError
from qwlab.lab.describe import count
from qwlab.lab.stored import Conditions, Stored, Table
from qwlab.lab.studies import first_changed
from qwlab.lab.synthetic.presets import preset_metadata
from qwlab.memory import MemoryPlan
from qwlab.worker.device import choose_devices

__all__ = ["Agreement", "Answers", "answer", "compare_answers", "plan_preset", "two_ranks"]


def two_ranks(config: Config) -> Config:
    """`config` on two cards if it may use two. Otherwise the ranks share the one card over gloo, or run on the CPU."""
    require_config(config)
    config = config.replace(tensor_parallel_size=2)
    if config.device in ("cpu", "mps") or not torch.cuda.is_available():
        return config.replace(device="cpu", collectives="gloo")
    if len(choose_devices(config)) > 1:
        return config
    # Start-up runs every size of batch once, which is slow through host memory.
    return config.replace(collectives="gloo", max_num_seqs=config.max_num_seqs or 2)


def plan_preset(name: str, **settings: Any) -> MemoryPlan:
    """A GPU's plan for one of `PRESETS`, from these settings and no file. It downloads nothing."""
    config = Config(env_file=False).replace(**settings | {"device": "cuda"})
    return plan_for(config, preset_metadata(name, config.quantize))


@dataclass(frozen=True, repr=False)
class Answers(Stored):
    """Greedy replies, kept so that a second engine can be compared after the first has given its memory back."""

    replies: Table

    def shown(self) -> Table:
        return [{name: repr(reply[name][:60]) for name in ("prompt", "text")} for reply in self.replies]


def answer(engine: InferenceEngine, prompts: Iterable[str], new_tokens: int = 32) -> Answers:
    if isinstance(prompts, str) or not (prompts := list(prompts)) or not all(isinstance(p, str) for p in prompts):
        raise RequestError("answer takes a list of one or more strings.")
    options = {"max_new_tokens": whole("new_tokens", new_tokens, 1), "temperature": 0, "ignore_eos": True}
    rows = []
    for prompt in prompts:
        reply = engine.complete(prompt, logprobs=0, **options)
        rows.append({"prompt": prompt, "text": reply.text, "tokens": reply.tokens, "logprobs": reply.logprobs})
    return Answers(Conditions.of(engine), rows)


@dataclass(frozen=True, repr=False)
class Agreement(Stored):
    other_ranks: int  # of the engine that was compared
    other_machine: str
    replies: Table

    def headline(self) -> str:
        return f"{self.conditions.line}.\nCompared with {count(self.other_ranks, 'rank')} on {self.other_machine}."

    def shown(self) -> Table:
        return [
            {
                "prompt": repr(reply["prompt"][:40]),
                "tokens": "the same" if reply["first_changed"] is None else f"differ from {reply['first_changed']}",
                "largest difference in log-probability": f"{max(reply['differences']):.2g}",
            }
            for reply in self.replies
        ]


def compare_answers(answers: Answers, engine: InferenceEngine) -> Agreement:
    """`engine` answers the same prompts. It also scores the given replies, so a changed token ends no comparison."""
    rows = []
    for given in answers.replies:
        prompt, tokens = engine.runtime.parser.prompt_ids(given["prompt"]), given["tokens"]
        own = engine.complete(prompt, max_new_tokens=len(tokens), temperature=0, ignore_eos=True).tokens
        differences = abs(engine.score(prompt + tokens)[-len(tokens) :] - given["logprobs"]).tolist()
        rows.append(
            {"prompt": given["prompt"], "first_changed": first_changed(tokens, own), "differences": differences}
        )
    return Agreement(answers.conditions, len(engine.memory().devices), Conditions.of(engine).machine, rows)
