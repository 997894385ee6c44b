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
