"""What compression has left out so far. It differs from rank to rank.

Buffers carry the place that they belong to. A rank takes only its own, whichever it is given, so
that loading one rank's checkpoint everywhere cannot count its errors twice.
"""

from __future__ import annotations

from typing import Dict, Mapping, NamedTuple

from torch import Tensor

from horovod.torch.one_bit.kernels import new_floats
from horovod.torch.one_bit.ownership import Place


class Errors(NamedTuple):
    """Those of one rank for one parameter, in units of the preconditioned momentum."""

    worker: Tensor  # From compressing its own momentum.
    server: Tensor  # From compressing the average of the blocks that it owns.


Share = Dict[int, Errors]  # By the parameter's index.


class ErrorBuffers(NamedTuple):
    """The shares of some members, by position: this rank's, or all of them for a checkpoint."""

    members: int
    shares: dict[int, Share]

    @property
    def is_complete(self) -> bool:
        """Whether every member's share is here."""
        return len(self.shares) == self.members

    def share_for(self, place: Place, counts: Mapping[int, int]) -> Share:
        """Return the errors with which a rank goes on, given each parameter's size by its index."""
        return {index: self._errors_for(place, index, count) for index, count in counts.items()}

    def _errors_for(self, place: Place, index: int, count: int) -> Errors:
        if place.members == self.members:
            if (own := self.shares.get(place.position, {}).get(index)) is not None:
                return own
        elif self.is_complete:
            return self._spread(place, index, count)
        return Errors(new_floats(count), new_floats(place.length(index, count)))

    def _spread(self, place: Place, index: int, count: int) -> Errors:
        """Keep what the weights are owed: the mean of the workers' errors, plus the server's."""
        worker, server = new_floats(count), new_floats(count)
        for position, share in self.shares.items():
            if index in share:
                worker += share[index].worker
                server[Place(position, self.members).elements(index, count)] = share[index].server
        worker.div_(self.members)
        if place.members == 1:  # It compresses only once, so it would never pay a server's error.
            return Errors(worker.add_(server), new_floats(count))
        return Errors(worker, server[place.elements(index, count)])


def no_errors() -> ErrorBuffers:
    """Return buffers that give zeros to every rank."""
    return ErrorBuffers(1, {})


def only(place: Place, share: Share) -> ErrorBuffers:
    """Return the buffers of a rank that holds nobody else's."""
    return ErrorBuffers(place.members, {place.position: share})
