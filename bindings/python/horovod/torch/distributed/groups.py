"""Creates the backend's process groups, and initializes Horovod for the first of them."""

from __future__ import annotations

import collections
import os
from typing import Any, Sequence

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from horovod.common import layout
from horovod.common.life_cycle import init, is_initialized
from horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    global_process_set,
    list_process_sets,
)
from horovod.torch import compiling
from horovod.torch.distributed import NAME
from horovod.torch.distributed.backend import Backend
from horovod.torch.distributed.communicator import Communicator
from horovod.torch.distributed.rendezvous import external_group

_HASH_LENGTH = 40
# Distinguishes groups with the same ranks. PyTorch's own group numbers differ between ranks once a
# group has been made by only some of them.
_groups_made: collections.Counter[frozenset[int]] = collections.Counter()


class _Group(dist.ProcessGroup):
    """A group whose tensors, on any device, go through Horovod."""

    def __init__(self, store: Any, comm: Communicator) -> None:
        super().__init__(store, comm.rank, comm.size)
        self._backend = Backend(comm)  # PyTorch keeps only the C++ object alive, not this one.
        self._set_default_backend(self.BackendType.CUSTOM)
        for device in ("cpu", "cuda"):
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, self._backend)

    def new_group(
        self,
        ranks: list[int],
        *,
        timeout: Any,
        backend: str,
        pg_options: object,
        group_name: Any,
        group_desc: str | None,
    ) -> dist.ProcessGroup | None:
        """Implement `dist.new_group`. Only here do non-members take part, as a new set requires."""
        # PyTorch names a group by a number if all ranks make it, and by a hash if only its members
        # do.
        is_made_by_all = len(group_name) < _HASH_LENGTH
        if ranks and is_made_by_all and _names_us(backend) and _find_set(ranks) is None:
            add_process_set(ranks)
        if self.rank() not in ranks:
            return None
        group, _ = c10d._new_process_group_helper(
            len(ranks),
            ranks.index(self.rank()),
            ranks,
            backend,
            c10d._get_default_store(),
            group_name,
            backend_options=pg_options,
            timeout=timeout,
            device_id=self.bound_device_id,
            group_desc=group_desc,
        )
        assert isinstance(group, dist.ProcessGroup)
        _unregister(group)  # The caller registers it.
        return group


def create_group(request: Any) -> _Group:
    """Create this member's process group for PyTorch's request."""
    ranks: Sequence[int] = request.global_ranks_in_group
    if ranks:
        _join_job(request.store, *_place_in_world(ranks))
    else:
        _join_job(request.store, request.group_rank, request.group_size)
        ranks = range(layout.size())
    process_set = global_process_set if len(ranks) == layout.size() else _find_set(ranks)
    if process_set is None:
        raise NotImplementedError(
            f"The backend '{NAME}' needs every rank's help to make the first group of the ranks "
            f"{list(ranks)}. Make it without use_local_synchronization, under a default group on "
            f"'{NAME}'; or first call hvd.add_process_set({sorted(ranks)}) on every rank"
        )
    _groups_made[frozenset(ranks)] += 1
    group = _Group(
        request.store, Communicator(str(_groups_made[frozenset(ranks)]), ranks, process_set)
    )
    if request.process_group.bound_device_id is not None:
        group.bound_device_id = request.process_group.bound_device_id
    return group


def _place_in_world(ranks: Sequence[int]) -> tuple[int, int]:
    if len(ranks) != dist.get_world_size() and not is_initialized():
        raise NotImplementedError(
            f"The backend '{NAME}' cannot start in a group of only the ranks {list(ranks)}. Use it "
            "for the default group, or first call hvd.init() and hvd.add_process_set on every rank"
        )
    return dist.get_rank(), dist.get_world_size()


def _names_us(backend: str) -> bool:
    return NAME in (part.split(":")[-1] for part in backend.split(","))


def _unregister(group: dist.ProcessGroup) -> None:
    torch._C._distributed_c10d._unregister_process_group(group.group_name)
    for groups in c10d._world.tags_to_pg.values():
        if group in groups:
            groups.remove(group)


def _join_job(store: Any, rank: int, size: int) -> None:
    """Initialize Horovod with this rank and size, unless the script has initialized it."""
    if not is_initialized():
        launched = os.environ.get("HOROVOD_RANK"), os.environ.get("HOROVOD_SIZE")
        # Prefer the launcher's rendezvous server, since the launcher monitors only its own ranks.
        init(None if launched == (str(rank), str(size)) else external_group(store, rank, size))
    if (layout.rank(), layout.size()) != (rank, size):
        raise ValueError(
            f"This process is rank {rank} of {size} to torch.distributed, but rank {layout.rank()} "
            f"of {layout.size()} to Horovod. Give init_process_group the rank and world_size of "
            "Horovod, or call hvd.shutdown() first"
        )


def _find_set(ranks: Sequence[int]) -> ProcessSet | None:
    """Return the registered set of these ranks, which all their groups share."""
    wanted = ProcessSet(ranks)
    for identifier, members in list_process_sets().items():
        if members == wanted.ranks:
            wanted.process_set_id = identifier
            return wanted
    return None


compiling.hide_package(())
