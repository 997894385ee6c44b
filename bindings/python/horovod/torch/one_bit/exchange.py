"""The compressed allreduce: each block goes to its owner, who averages it and tells everybody."""

from __future__ import annotations

import functools
import itertools
from typing import Mapping, NamedTuple

import torch
from torch import Tensor

from horovod.torch.collectives.alltoall import alltoall
from horovod.torch.collectives.launch import gather_into
from horovod.torch.one_bit import kernels
from horovod.torch.one_bit.error_buffers import Share
from horovod.torch.one_bit.ownership import Place, as_indices
from horovod.torch.one_bit.peers import Peers


class _Route(NamedTuple):
    order: Tensor  # The packets' rows, sorted by owner.
    blocks: list[list[int]]  # How many each owner has of each parameter.


class Exchange:
    """That of one step. Fill `packets`, and `run` replaces them by their mean over the ranks."""

    def __init__(self, peers: Peers, counts: Mapping[int, int]) -> None:
        """`counts` holds the size of each parameter that takes part, by its index."""
        self._peers = peers
        self._route = _find_route(peers.place.members, tuple(counts.items()))
        self._rows = kernels.new_packets(len(self._route.order))
        blocks = [kernels.blocks_in(count) for count in counts.values()]
        self.packets = dict(zip(counts, self._rows.split(blocks)))

    def run(self, errors: Share) -> None:
        """Average, and add what this second compression misses to the server's errors."""
        if self._peers.is_alone:  # The mean of one packet is that packet.
            return
        (position, members), process_set = self._peers.place, self._peers.process_set
        order, blocks = self._route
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
def _find_route(members: int, counts: tuple[tuple[int, int], ...]) -> _Route:
    starts = [0, *itertools.accumulate(kernels.blocks_in(count) for _, count in counts)]
    owned = [[Place(owner, members).blocks(*each) for each in counts] for owner in range(members)]
    rows = [as_indices(blocks) + start for ranges in owned for blocks, start in zip(ranges, starts)]
    return _Route(torch.cat(rows), [list(map(len, ranges)) for ranges in owned])
