"""Joining and leaving the job."""

from __future__ import annotations

import atexit
from typing import Any, Sequence

from horovod import _native
from horovod.common.layout import size
from horovod.common.membership import read_comm
from horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    forget_process_sets,
    global_process_set,
)
from horovod.common.static_sets import awaits_registration, read_process_sets, resolve_communicators

_shutdowns = 0


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Join the job, and wait until every rank has.

    Without a launcher this process is rank 0 of 1. A repeated call does nothing, and a call after
    `shutdown` joins again. `shutdown` runs by itself when the interpreter exits.

    Args:
        comm: Who forms the job. None or an empty list: all launched ranks. A list: those ranks,
            numbered in its order; the ranks that are not in it get a warning, and form a job of
            their own. An mpi4py communicator: its members.
        process_sets: Sets to register, the same on every rank. They get their ids in place.
            Or "dynamic", which is not needed: `add_process_set` always works.

    Raises:
        ValueError: The job could not be joined. The message says why.
    """
    membership = read_comm(comm)
    listed = read_process_sets(process_sets, comm)
    if is_initialized():
        if any(map(awaits_registration, listed)):
            raise ValueError(
                "init() has been called already, so it cannot register new process sets; "
                "use add_process_set"
            )
        return

    static_sets = resolve_communicators(listed, comm)
    agreement = f"process_sets={[each.ranks for each in static_sets]}" if static_sets else ""
    # Before joining, so that an interrupt cannot leave a member that never says goodbye.
    atexit.unregister(shutdown)
    atexit.register(shutdown)
    _native.init(agreement, *membership)
    global_process_set.ranks = list(range(size()))
    try:
        for each in static_sets:
            add_process_set(each)
    except ValueError as error:
        shutdown()
        raise ValueError(f"Horovod initialization failed: {error}") from None


def shutdown() -> None:
    """Leave the job, and forget all handles and process sets.

    Operations that not every rank has started fail, here and on the other ranks. It is safe to
    call this before `init`, or twice.
    """
    global _shutdowns  # noqa: PLW0603
    _shutdowns += 1
    _native.shutdown()
    forget_process_sets()


def count_shutdowns() -> int:
    """Return a number that changes whenever all handles are forgotten."""
    return _shutdowns


def is_initialized() -> bool:
    """Return True between `init` and this process's own `shutdown`."""
    return _native.is_initialized()
