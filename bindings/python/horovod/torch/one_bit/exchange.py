"""The compressed allreduce of the 1-bit optimizers, and its error feedback.

Each block of a parameter is sent to its owner, which averages it and sends the result to all ranks.
Blocks are assigned to owners round-robin, starting at the parameter's index. So the shares are
even, and do not depend on which other parameters take part in a step.

The error buffers hold what compression has lost so far, and differ from rank to rank. They record
which rank they belong to, and a rank uses only its own. So loading one rank's checkpoint on every
rank cannot count its errors twice.
"""

from __future__ import annotations

import functools
import itertools
from typing import Dict, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.objects import allgather_object, allgather_object_in, broadcast_object
from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Average
from horovod.torch.collectives.allreduce import grouped_allreduce
from horovod.torch.collectives.alltoall import alltoall
from horovod.torch.collectives.call import gather_into
from horovod.torch.collectives.send_recv import recv, send
from horovod.torch.one_bit import kernels
from horovod.torch.one_bit.kernels import BLOCK, blocks_in, new_floats

PROGRESS_DIFFERS = (
    "The ranks' 1-bit optimizers differ in their parameters' sizes, in warmup_steps, or in the "
    "steps that they have taken. After loading a checkpoint on one rank, call "
    "hvd.broadcast_optimizer_state on all"
)
_NAME = "one_bit.errors"


class _OwnerLayout(NamedTuple):
    order: Tensor  # The packets' rows, sorted by owner.
    blocks: list[list[int]]  # For each owner, its number of blocks of each parameter.


class Exchange:
    """The allreduce of one step. Fill `packets`, and `run` replaces them by their mean."""

    def __init__(self, peers: Peers, counts: Mapping[int, int]) -> None:
        """`counts` holds the size of each parameter that takes part, by its index."""
        self._peers = peers
        self._layout = _owner_layout(peers.place.members, tuple(counts.items()))
        self._rows = kernels.new_packets(len(self._layout.order))
        blocks = [kernels.blocks_in(count) for count in counts.values()]
        self.packets = dict(zip(counts, self._rows.split(blocks)))

    def run(self, errors: Share) -> None:
        """Average the packets, and add the error of recompressing the mean to the server errors."""
        if self._peers.is_alone:  # The mean of one packet is that packet.
            return
        (position, members), process_set = self._peers.place, self._peers.process_set
        order, blocks = self._layout
        splits = list(map(sum, blocks))
        by_owner = self._rows.index_select(0, order)
        received, _ = alltoall(by_owner, splits, "one_bit.momentum", process_set)
        received = received.view(members, splits[position], kernels.PACKET_BYTES)
        own = by_owner.split(splits)[position]
        parts = received.split(blocks[position], dim=1), own.split(blocks[position])
        for index, theirs, mean in zip(self.packets, *parts):
            kernels.combine(theirs, errors[index].server, mean)
        gather_into("allgather", "one_bit.mean", [own], [by_owner], process_set).run()
        self._rows.index_copy_(0, order, by_owner)


@functools.lru_cache(maxsize=8)
def _owner_layout(members: int, counts: tuple[tuple[int, int], ...]) -> _OwnerLayout:
    starts = [0, *itertools.accumulate(kernels.blocks_in(count) for _, count in counts)]
    owned = [[Place(owner, members).blocks(*each) for each in counts] for owner in range(members)]
    rows = [
        _as_indices(blocks) + start for ranges in owned for blocks, start in zip(ranges, starts)
    ]
    return _OwnerLayout(torch.cat(rows), [list(map(len, ranges)) for ranges in owned])


class Place(NamedTuple):
    """A rank's position among the members of the optimizer's process set."""

    position: int
    members: int

    def blocks(self, index: int, count: int) -> range:
        """Return this rank's blocks of the parameter at `index`, which has `count` elements."""
        return range((self.position - index) % self.members, blocks_in(count), self.members)

    def length(self, index: int, count: int) -> int:
        """Return the number of elements in this rank's blocks."""
        blocks = self.blocks(index, count)
        return (len(blocks) - 1) * BLOCK + min(BLOCK, count - blocks[-1] * BLOCK) if blocks else 0

    def elements(self, index: int, count: int) -> Tensor:
        """Return the indices of those elements in the flattened parameter."""
        starts = _as_indices(self.blocks(index, count)) * BLOCK
        return (starts[:, None] + _as_indices(range(BLOCK))).view(-1)[: self.length(index, count)]


def _as_indices(numbers: range) -> Tensor:
    """Return the numbers as a tensor."""
    return torch.arange(len(numbers), device="cpu") * numbers.step + numbers.start


class Peers:
    """The current members of a process set. A rank outside the set trains alone."""

    def __init__(self, process_set: ProcessSet) -> None:
        # Use only the set's ranks: a new worker of an elastic job syncs before it can register the
        # set.
        own, ranks = rank(), process_set.ranks or []
        self.process_set = process_set
        self.place = Place(ranks.index(own), len(ranks)) if own in ranks else Place(0, 1)
        self.is_alone = self.place.members == 1

    def check_progress(self, progress: object) -> None:
        """Raise on all members unless they pass equal values."""
        if not self.is_alone:
            first, *rest = allgather_object_in(self.process_set, progress, "one_bit.progress")
            if any(each != first for each in rest):
                raise PermanentHorovodInternalError(PROGRESS_DIFFERS)

    def average(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the exact means over the ranks."""
        if self.is_alone or not gradients:
            return gradients
        return grouped_allreduce(
            gradients, name="one_bit.warm_up", op=Average, process_set=self.process_set
        )


class Errors(NamedTuple):
    """One rank's compression errors for one parameter, in units of the preconditioned momentum."""

    worker: Tensor  # From compressing its own momentum.
    server: Tensor  # From compressing the average of the blocks that it owns.


Share = Dict[int, Errors]  # By the parameter's index.


class ErrorBuffers(NamedTuple):
    """The errors of some members, by position: only this rank's, or all for a checkpoint."""

    members: int
    shares: dict[int, Share]

    @property
    def is_complete(self) -> bool:
        """Whether every member's share is here."""
        return len(self.shares) == self.members

    def share_for(self, place: Place, counts: Mapping[int, int]) -> Share:
        """Return the errors that a rank continues with. `counts` has each parameter's size."""
        return {index: self._errors_for(place, index, count) for index, count in counts.items()}

    def _errors_for(self, place: Place, index: int, count: int) -> Errors:
        if place.members == self.members:
            if (own := self.shares.get(place.position, {}).get(index)) is not None:
                return own
        elif self.is_complete:
            return self._spread(place, index, count)
        return Errors(new_floats(count), new_floats(place.length(index, count)))

    def _spread(self, place: Place, index: int, count: int) -> Errors:
        """Redistribute the errors for another number of ranks.

        The total pending error is preserved: the mean of the worker errors, plus the server error.
        """
        worker, server = new_floats(count), new_floats(count)
        for position, share in self.shares.items():
            if index in share:
                worker += share[index].worker
                server[Place(position, self.members).elements(index, count)] = share[index].server
        worker.div_(self.members)
        # A single rank compresses only once, and would never apply a server error.
        if place.members == 1:
            return Errors(worker.add_(server), new_floats(count))
        return Errors(worker, server[place.elements(index, count)])


def no_errors() -> ErrorBuffers:
    """Return buffers that give zeros to every rank."""
    return ErrorBuffers(1, {})


def only(place: Place, share: Share) -> ErrorBuffers:
    """Return buffers that hold only this rank's errors."""
    return ErrorBuffers(place.members, {place.position: share})


def gather_errors(
    errors: ErrorBuffers, counts: Mapping[int, int], peers: Peers, to: int
) -> ErrorBuffers:
    """Return every member's share on the rank `to`, and `errors` on the others."""
    own = errors.share_for(peers.place, counts)
    if peers.is_alone:
        return only(peers.place, own)
    if rank() != to:
        _send_share(own, to)
        return errors
    members = peers.place.members
    shares = {
        position: own if member == to else _receive_share(Place(position, members), counts, member)
        for position, member in enumerate(peers.process_set.ranks or ())
    }
    return ErrorBuffers(members, shares)


def scatter_errors(
    errors: ErrorBuffers, counts: Mapping[int, int], place: Place, root: int
) -> ErrorBuffers:
    """Send each rank of the job its errors, if the root has all. Otherwise return `errors`."""
    if not broadcast_object(errors.is_complete, root, _NAME):
        return errors
    places = allgather_object(place, _NAME)
    if rank() != root:
        return only(place, _receive_share(place, counts, root))
    for other, their_place in enumerate(places):
        if other != root:
            _send_share(errors.share_for(their_place, counts), other)
    return only(place, errors.share_for(place, counts))


def _send_share(share: Share, receiver: int) -> None:
    for errors in share.values():
        for tensor in errors:
            send(tensor, receiver, _NAME)


def _receive_share(place: Place, counts: Mapping[int, int], sender: int) -> Share:
    share = no_errors().share_for(place, counts)
    for errors in share.values():
        for tensor in errors:
            recv(tensor, sender, _NAME)
    return share
