"""The gradients at stage 2, where `.grad` is None after backward.

`GradientSums` holds this rank's shards of the reduced gradients. `AbsentGradients` detects when the
script zeroes the gradients. That would find None in `.grad` and silently do nothing, so PyTorch's
`zero_grad` methods are wrapped, once the first optimizer at stage 2 exists. For all other
parameters they work as before.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from typing import Any, Collection, Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from horovod.torch.compiling import eager
from horovod.torch.sharding.pieces import Place
from horovod.torch.sharding.shards import Shards

SETS_TO_NONE_BY_DEFAULT: bool = (
    inspect.signature(Optimizer.zero_grad).parameters["set_to_none"].default
)

# By the id of the parameter, which the optimizer keeps alive.
_watchers: weakref.WeakValueDictionary[int, AbsentGradients] = weakref.WeakValueDictionary()


class GradientSums:
    """This rank's shards of the reduced gradients, summed over the passes of a step.

    The buffers are reused. Allocating them during backward would fragment the heap.
    """

    def __init__(self, shards: Shards) -> None:
        self.present: dict[Tensor, Tensor] = {}
        self._shards = shards
        self._buffers: dict[Tensor, Tensor] = {}
        self._place: Place | None = None

    def allocate(self, parameters: Collection[Tensor]) -> None:
        """Keep buffers for exactly these parameters."""
        place = self._shards.current_place()
        if place != self._place:
            self._buffers, self._place = {}, place
        targets = self._buffers
        self._buffers = {each: targets[each] for each in parameters if each in targets}
        for each in parameters:
            if each not in self._buffers:
                shard = place.shard_of(each.numel())
                self._buffers[each] = self._shards.storage.allocate(each, shard.stop - shard.start)

    def output_for(self, parameter: Tensor, gradient: Tensor, is_first: bool) -> Tensor:
        """Return a buffer to receive a gradient's shard: the final buffer, if possible."""
        target = self._buffers[parameter]
        fits = (target.dtype, target.is_cpu) == (gradient.dtype, gradient.is_cpu)
        if fits and is_first and parameter not in self.present:
            return target
        return gradient.new_empty(len(target))

    def add(self, parameter: Tensor, shard: Tensor) -> None:
        """Add the shard from one pass."""
        if parameter in self.present:
            self.present[parameter].add_(self._shards.storage.convert(shard))
        else:
            target = self._buffers[parameter]
            self.present[parameter] = target if shard is target else target.copy_(shard)

    def add_zeros(self, parameter: Tensor) -> None:
        """Set a gradient of zeros for a parameter that no pass has sent."""
        shard = self._shards.current_place().shard_of(parameter.numel())
        target = self._shards.storage.allocate(parameter, shard.stop - shard.start)
        self.present[parameter] = target.zero_()

    def clear(self) -> None:
        """Drop all gradients, but keep the buffers."""
        self.present = {}


class AbsentGradients:
    """Records which gradients of one optimizer the script has zeroed.

    Attributes:
        zeroed: By the id of each zeroed parameter, whether its gradient was set to None.
    """

    def __init__(self) -> None:
        self.zeroed: dict[int, bool] = {}
        _wrap_pytorch()

    def watch(self, parameters: Iterable[Tensor]) -> None:
        """Watch these parameters from now on."""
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
