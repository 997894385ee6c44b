"""This rank's stretches of the reduced gradients, summed over the passes of a step."""

from __future__ import annotations

from typing import Collection

from torch import Tensor

from horovod.torch.sharding.pieces import Place
from horovod.torch.sharding.shards import Shards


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

    def add(self, parameter: Tensor, stretch: Tensor) -> None:
        """Add what one pass has given."""
        if parameter in self.present:
            self.present[parameter].add_(self._shards.storage.convert(stretch))
        else:
            self.present[parameter] = self._rooms[parameter].copy_(stretch)

    def clear(self) -> None:
        """Have no gradient."""
        self.present = {}
