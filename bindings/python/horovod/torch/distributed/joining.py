"""Joins the job that torch.distributed has formed, and finds process sets for its groups."""

from __future__ import annotations

import os
from typing import Any, Sequence

from horovod.common import layout
from horovod.common.life_cycle import init, is_initialized
from horovod.common.membership import Circle
from horovod.common.process_sets import ProcessSet, list_process_sets


def join_job(store: Any, rank: int, size: int) -> None:
    """Initialize Horovod with these ranks, unless the script has."""
    if not is_initialized():
        launched = os.environ.get("HOROVOD_RANK"), os.environ.get("HOROVOD_SIZE")
        # The launcher watches only over ranks that meet at its server.
        init(None if launched == (str(rank), str(size)) else _circle(store, rank, size))
    if (layout.rank(), layout.size()) != (rank, size):
        raise ValueError(
            f"This process is rank {rank} of {size} to torch.distributed, but rank {layout.rank()} "
            f"of {layout.size()} to Horovod. Give init_process_group the rank and world_size of "
            "Horovod, or call hvd.shutdown() first"
        )


def find_set(ranks: Sequence[int]) -> ProcessSet | None:
    """Return the registered set of these ranks, which all their groups share."""
    wanted = ProcessSet(ranks)
    for identifier, members in list_process_sets().items():
        if members == wanted.ranks:
            wanted.process_set_id = identifier
            return wanted
    return None


def _circle(store: Any, rank: int, size: int) -> Circle:
    def broadcast(invitation: bytes) -> bytes:
        # The store of torchrun outlives a group, and still holds the earlier invitations.
        key = f"hvd/invitation/{(store.add('hvd/arrivals', 1) - 1) // size}"
        if rank == 0:
            store.set(key, invitation)
        return bytes(store.get(key))

    return Circle(rank, size, broadcast)
