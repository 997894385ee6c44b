"""Notices when a script zeroes the gradients that stage 2 has taken out of `.grad`.

Zeroing would find None there, and silently do nothing. No tensor is left to show such a call, so
PyTorch's own entry points are wrapped, from the first optimizer at stage 2 on. For all other
parameters they work as before.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any, Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from horovod.torch.compiling import eager

SETS_TO_NONE_BY_DEFAULT: bool = (
    inspect.signature(Optimizer.zero_grad).parameters["set_to_none"].default
)

# By the id of the parameter, which the optimizer keeps alive.
_watchers: weakref.WeakValueDictionary[int, AbsentGradients] = weakref.WeakValueDictionary()


class AbsentGradients:
    """Those of one optimizer.

    Attributes:
        zeroed: By the id of each parameter that the script has zeroed, whether it was to None.
    """

    def __init__(self) -> None:
        self.zeroed: dict[int, bool] = {}
        _wrap_pytorch()

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Watch these from now on."""
        _watchers.update(dict.fromkeys(map(id, parameters), self))


@eager
def _note_zeroed(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    for key in map(id, parameters) if _watchers else ():
        if (watcher := _watchers.get(key)) is not None:
            watcher.zeroed[key] = set_to_none or watcher.zeroed.get(key, False)


@functools.lru_cache(maxsize=None)
def _wrap_pytorch() -> None:
    zero_module, zero_optimizer = nn.Module.zero_grad, Optimizer.zero_grad
    set_attribute = nn.Parameter.__setattr__

    @functools.wraps(zero_module)
    def zero_grad(module: nn.Module, set_to_none: bool = SETS_TO_NONE_BY_DEFAULT) -> None:
        _note_zeroed(module.parameters(), set_to_none)
        zero_module(module, set_to_none)

    @functools.wraps(zero_optimizer)
    def zero_groups(optimizer: Optimizer, set_to_none: bool = SETS_TO_NONE_BY_DEFAULT) -> None:
        _note_zeroed((p for group in optimizer.param_groups for p in group["params"]), set_to_none)
        zero_optimizer(optimizer, set_to_none)

    def assign(parameter: Any, name: str, value: object) -> None:
        if value is None and name == "grad":
            _note_zeroed([parameter], set_to_none=True)
        set_attribute(parameter, name, value)

    nn.Module.zero_grad = zero_grad  # type: ignore[method-assign, assignment]
    nn.Parameter.__setattr__ = assign  # type: ignore[method-assign]
    Optimizer.zero_grad = zero_groups  # type: ignore[method-assign, assignment]
