"""Creates the backend's process groups, and initializes Horovod for the first of them."""

from __future__ import annotations

import atexit
import collections
import hashlib
import os
import sys
import time
import weakref
from datetime import timedelta
from typing import Any, Sequence

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from horovod import _native
from horovod.common import layout
from horovod.common.life_cycle import init, is_initialized, shutdown
from horovod.common.process_sets import add_set_among
from horovod.torch import compiling
from horovod.torch.distributed import NAME
from horovod.torch.distributed.backend import Backend
from horovod.torch.distributed.communicator import Communicator
from horovod.torch.distributed.futures import stop_threads
from horovod.torch.distributed.old_versions import OldGroup, OldWork
from horovod.torch.distributed.rendezvous import external_group
from horovod.torch.distributed.timeouts import describe_timeout
from horovod.torch.distributed.work import Work
from horovod.torch.internals import is_pytorch_at_least

_MAX_POLL_SECONDS = 0.1
# Distinguishes groups with the same ranks. PyTorch's own group numbers differ between ranks once a
# group has been made by only some of them.
_groups_made: collections.Counter[frozenset[int]] = collections.Counter()
# PyTorch's group keeps only the C++ half of its backend alive.
_backends: weakref.WeakKeyDictionary[Any, Backend] = weakref.WeakKeyDictionary()
_has_initialized = False  # Whether a group, and not the script, has called `init`.


def create_group(request: Any) -> Backend | OldGroup:
    """Create this member's end of a process group. Ranks outside the group take no part."""
    ranks: Sequence[int] = request.global_ranks_in_group
    if ranks:
        _join_job(request.store, *_place_in_world(ranks))
    else:
        if _has_initialized:
            shutdown()  # A later default group may have other ranks, or follow a failure.
        _join_job(request.store, request.group_rank, request.group_size)
        ranks = range(layout.size())
    members = frozenset(ranks)
    if len(members) < layout.size() and members not in _groups_made:
        _await_members(sorted(members), request.timeout)
    process_set = add_set_among(ranks)
    _groups_made[members] += 1
    arguments = str(_groups_made[members]), ranks, process_set, request.timeout
    if not is_pytorch_at_least("2.16"):
        return OldGroup(request.store, Communicator(*arguments, OldWork))
    backend = _backends[request.process_group] = Backend(Communicator(*arguments, Work))
    return backend


def warn_if_unused() -> None:
    """Warn at exit if no group has carried a tensor. Accelerate makes one even to train alone."""
    has_crashed = hasattr(sys, "last_value")
    if is_initialized() and not Communicator.has_carried_tensors and not has_crashed:
        _native.warn_once(
            "unused groups",
            f"--torch-backend {NAME} had no effect: rank {layout.rank()} has exchanged no tensor "
            "through torch.distributed, so it may have trained alone. On CPUs, Trainer needs "
            "use_cpu=True, and Accelerator needs cpu=True",
        )


def _await_members(ranks: list[int], timeout: timedelta) -> None:
    """Meet in PyTorch's store first, since adding a process set has no timeout and no Ctrl-C."""
    store = c10d._get_default_store()
    prefix = f"hvd/members/{hashlib.sha256(repr(ranks).encode()).hexdigest()}/"
    store.set(f"{prefix}{layout.rank()}", "")
    start = time.monotonic()
    while not store.check([f"{prefix}{rank}" for rank in ranks]):
        waited = time.monotonic() - start
        if waited >= timeout.total_seconds() and (
            missing := [rank for rank in ranks if not store.check([f"{prefix}{rank}"])]
        ):
            store.delete_key(f"{prefix}{layout.rank()}")  # So that a late member times out too.
            cause = describe_timeout("new_group", timeout.total_seconds(), missing)
            raise dist.DistBackendError(f"This rank {cause}")
        time.sleep(min(waited / 8, _MAX_POLL_SECONDS))


def _place_in_world(ranks: Sequence[int]) -> tuple[int, int]:
    if len(ranks) != dist.get_world_size() and not is_initialized():
        raise NotImplementedError(
            f"The backend '{NAME}' cannot start in a group of only the ranks {list(ranks)}. Use it "
            "for the default group, or first call hvd.init() on every rank"
        )
    return dist.get_rank(), dist.get_world_size()


def _join_job(store: Any, rank: int, size: int) -> None:
    """Initialize Horovod with this rank and size, unless the script has initialized it."""
    global _has_initialized  # noqa: PLW0603
    if not is_initialized():
        _has_initialized = True
        _groups_made.clear()
        launched = os.environ.get("HOROVOD_RANK"), os.environ.get("HOROVOD_SIZE")
        # Prefer the launcher's rendezvous server, since the launcher monitors only its own ranks.
        init(None if launched == (str(rank), str(size)) else external_group(store, rank, size))
    # Handlers run in reverse, so this one comes before Horovod's own shutdown.
    atexit.unregister(stop_threads)
    atexit.register(stop_threads)
    if (layout.rank(), layout.size()) != (rank, size):
        raise ValueError(
            f"This process is rank {rank} of {size} to torch.distributed, but rank {layout.rank()} "
            f"of {layout.size()} to Horovod. Give init_process_group the rank and world_size of "
            "Horovod, or call hvd.shutdown() first"
        )


compiling.hide_package(())
