"""What changes when a kernel takes the place of its twin in plain torch."""

import html
import inspect
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from qwlab.checks import whole
from qwlab.engine.engine import InferenceEngine
from qwlab.errors import ConfigError
from qwlab.lab.stored import MARKER, Conditions, Stored, Table
from qwlab.lab.tiny import Gptq, make_tiny
from qwlab.ops import OP_NAMES, TORCH, Ops

__all__ = ["SideBySide", "Twins", "swap_each", "using", "write_small_model"]


def write_small_model(folder: Path | str) -> Path:
    """A random model that uses every kind of kernel, yet is small enough for Triton's interpreter."""
    from transformers.utils import logging

    layers: dict[str, Any] = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    with ExitStack() as stack:
        if logging.is_progress_bar_enabled():  # in a notebook its bar is a widget, which a saved copy cannot show
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        model = make_tiny(Path(folder, "two-block-hybrid"), gptq=Gptq(), head_dim=32, **layers)
    (model / MARKER).write_text("{}")
    return model


def using(engine: InferenceEngine, ops: Ops) -> AbstractContextManager[None]:
    """The same as `engine.eager(ops=ops)`."""
    return engine.eager(ops=ops)


@dataclass(frozen=True, repr=False)
class Twins(Stored):
    swaps: Table

    def shown(self) -> Table:
        return [row | {"difference": f"{row['difference']:.1e}"} for row in self.swaps]


def swap_each(engine: InferenceEngine, tokens: int = 20) -> Twins:
    """Read a random prompt and decode two tokens in plain torch, then with each op's kernel in turn, then with all."""
    if not isinstance(engine.model, nn.Module):
        raise ConfigError("Ops are swapped in this process, so set TENSOR_PARALLEL_SIZE=1 and WORKER_PROCESS=off.")
    kernels = engine.runtime.worker.ops
    if kernels is TORCH:
        raise ConfigError(
            "This engine has no kernels to swap in. Set KERNELS=triton and, with no GPU, TRITON_INTERPRET=1."
        )
    prompt = random.Random(0).choices(range(engine.runtime.spec.vocab_size), k=whole("tokens", tokens, 2))
    # The bias makes every run decode the same tokens, and leaves the log-probabilities the model's own.
    options = {"logit_bias": {prompt[0]: 1e4}, "temperature": 0, "ignore_eos": True}

    def logprobs(ops: Ops) -> np.ndarray:
        with engine.eager(ops=ops):
            reply = engine.complete(prompt, max_new_tokens=3, logprobs=1, prompt_logprobs=True, **options)
        best = (value for top in reply.top_logprobs or () for value in top.values())
        return np.array([*(reply.prompt_logprobs or ()), *(reply.logprobs or ()), *best])

    calls = dict.fromkeys(OP_NAMES, 0)

    def counted(name: str, op: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        calls[name] += 1
        return op(*args, **keywords)

    expected = logprobs(TORCH.wrapped(counted))
    mixes = {name: replace(TORCH, **{name: getattr(kernels, name)}) for name in OP_NAMES if calls[name]}
    calls["all"] = sum(calls.values())
    swaps = [
        {"op": name, "calls": calls[name], "difference": float(np.abs(logprobs(ops) - expected).max())}
        for name, ops in (mixes | {"all": kernels}).items()
    ]
    return Twins(Conditions.of(engine), swaps)


class SideBySide:
    """The source of functions or Triton kernels, which a notebook shows next to each other where there is room."""

    def __init__(self, *functions: Any) -> None:
        plain = [getattr(function, "fn", function) for function in functions]
        self._sources = {f"{each.__module__}.{each.__name__}": inspect.getsource(each) for each in plain}

    def __repr__(self) -> str:
        return "\n".join(f"# {name}\n{source}" for name, source in self._sources.items())

    def _repr_html_(self) -> str:
        style = "flex: 1 1 auto; max-width: 100%; overflow-x: auto; border-left: 3px solid #888; padding-left: 10px"
        columns = "".join(
            f'<div style="{style}"><b>{html.escape(name)}</b>'
            f'<pre style="white-space: pre; font-size: 11px; margin: 4px 0">{html.escape(source)}</pre></div>'
            for name, source in self._sources.items()
        )
        return f'<div style="display: flex; flex-wrap: wrap; gap: 14px">{columns}</div>'
