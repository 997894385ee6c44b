"""This rank's stretches of the reduced gradients, summed over the passes of a step.

Notices when a script zeroes the gradients that stage 2 has taken out of `.grad`.

Zeroing would find None there, and silently do nothing. No tensor is left to show such a call, so
PyTorch's own entry points are wrapped, from the first optimizer at stage 2 on. For all other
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
    """Its memory lasts. Taken during backward, it would pin the holes that gradients leave."""

    def __init__(self, shards: Shards) -> None:
        self.present: dict[Tensor, Tensor] = {}
        self._shards = shards
        self._rooms: dict[Tensor, Tensor] = {}
        self._place: Place | None = None

    def make_room(self, parameters: Collection[Tensor]) -> None:
        """Have memory for just these."""
        place = self._shards.present_place()
        if place != self._place:
            self._rooms, self._place = {}, place
        rooms = self._rooms
        self._rooms = {each: rooms[each] for each in parameters if each in rooms}
        for each in parameters:
            if each not in self._rooms:
                stretch = place.stretch_of(each.numel())
                self._rooms[each] = self._shards.storage.allocate(
                    each, stretch.stop - stretch.start
                )

    def output_for(self, parameter: Tensor, gradient: Tensor, is_first: bool) -> Tensor:
        """Return where a gradient's stretch should arrive: if possible, where it will stay."""
        room = self._rooms[parameter]
        fits = (room.dtype, room.is_cpu) == (gradient.dtype, gradient.is_cpu)
        if fits and is_first and parameter not in self.present:
            return room
        return gradient.new_empty(len(room))

    def add(self, parameter: Tensor, stretch: Tensor) -> None:
        """Add what one pass has given."""
        if parameter in self.present:
            self.present[parameter].add_(self._shards.storage.convert(stretch))
        else:
            room = self._rooms[parameter]
            self.present[parameter] = room if stretch is room else room.copy_(stretch)

    def add_zeros(self, parameter: Tensor) -> None:
        """Have a gradient of zeros for one that no pass has sent."""
        stretch = self._shards.present_place().stretch_of(parameter.numel())
        room = self._shards.storage.allocate(parameter, stretch.stop - stretch.start)
        self.present[parameter] = room.zero_()

    def clear(self) -> None:
        """Have no gradient."""
        self.present = {}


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
