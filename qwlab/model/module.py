"""The base of the model's modules, and what the engine has to know of a user's hooks and edits to weights."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from qwlab.ops.weights import named_tensors

_hooks_fire = ContextVar("hooks_fire", default=True)


@contextmanager
def without_hooks() -> Iterator[None]:
    token = _hooks_fire.set(False)
    try:
        yield
    finally:
        _hooks_fire.reset(token)


class Module(nn.Module):
    def __call__(self, *args: Any, **options: Any) -> Any:
        return super().__call__(*args, **options) if _hooks_fire.get() else self.forward(*args, **options)

    def __setattr__(self, name: str, value: Any) -> None:
        """Kernels and graphs hold the addresses of the weights, so a new weight is copied into the old one."""
        if isinstance(value, Tensor) and name in vars(self).get("_buffers", ()):
            getattr(self, name).copy_(value.detach())
        else:
            super().__setattr__(name, value)

    def register(self, weights: object, name: str = "") -> None:
        """Show a record's tensors in `named_buffers()` and `state_dict()`."""
        for path, tensor in named_tensors(weights, name):
            self.register_buffer(path, tensor)


class ModelWatch:
    """Quick enough to ask at every step."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = list(model.buffers())
        self._registries = [torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        for module in model.modules():
            self._registries += [module._forward_hooks, module._forward_pre_hooks]

    def hooks(self) -> tuple[Hashable, ...]:
        """The id of each hook's handle. torch never gives one out twice."""
        return tuple(handle for registry in filter(None, self._registries) for handle in list(registry))

    def weight_edits(self) -> int:
        """torch counts the writes to a tensor, except those that go through `.data` or numpy."""
        return sum([tensor._version for tensor in self._weights])
