"""`init` and `shutdown`, and the registration of the process sets that are passed to `init`."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
from typing import Any, Iterable, Sequence

from horovod import _native
from horovod.common.exceptions import (
    HorovodInternalError,
    PermanentHorovodInternalError,
    RemovedFromJob,
    StartupHorovodInternalError,
)
from horovod.common.gpus import offer_nccl_wheels
from horovod.common.layout import rank, size
from horovod.common.membership import is_communicator, keep_world_from_children, read_comm
from horovod.common.objects import allgather_object
from horovod.common.process_sets import (
    ProcessSet,
    add_process_set,
    forget_process_sets,
    global_process_set,
    register,
)
from horovod.common.stacks import offer_stacks

_LAYOUT_VARIABLES = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE")

_shutdowns = 0
_elastic_rank: int | None = None


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Initialize Horovod: join the job, and wait until every rank has joined.

    Without a launcher this process is rank 0 of 1. A repeated call does nothing, and a call after
    `shutdown` joins again. `shutdown` is called automatically when the interpreter exits.

    Args:
        comm: The processes that form the job. None or an empty list means all launched ranks. A
            list means those ranks, renumbered in its order; the other ranks get a warning, and form
            a job of their own. An mpi4py communicator means its members.
        process_sets: Process sets to register, the same on every rank. Each gets its
            `process_set_id`. The value "dynamic" is accepted but not needed, since
            `add_process_set` always works.

    Raises:
        ValueError: The job could not be joined. The message says why. If another rank is the cause,
            the error is also a HorovodInternalError.
        SystemExit: An elastic job no longer needs this worker. The exit status is 0.
    """
    keep_world_from_children()
    membership = read_comm(comm)
    listed = _read_process_sets(process_sets, comm)
    if is_initialized():
        if any(map(_awaits_registration, listed)):
            raise ValueError(
                "init() has been called already, so it cannot register new process sets; "
                "use add_process_set"
            )
        return

    static_sets = _resolve_communicators(listed, comm)
    offer_stacks()
    offer_nccl_wheels()
    # Register before joining, so that a rank that is interrupted in `init` still leaves cleanly.
    atexit.unregister(shutdown)
    atexit.register(shutdown)
    while True:
        _join(membership, static_sets)
        try:
            for each in _choose_for_elastic_job(static_sets) if is_elastic() else static_sets:
                add_process_set(each)
            return
        except ValueError as error:
            shutdown()
            raise ValueError(f"Horovod initialization failed: {error}") from None
        except HorovodInternalError as error:
            shutdown()
            if not is_elastic() or isinstance(error, PermanentHorovodInternalError):
                raise StartupHorovodInternalError(
                    f"Horovod initialization failed: {error}"
                ) from None


def _join(membership: tuple[Any, ...], static_sets: list[ProcessSet]) -> None:
    global _elastic_rank  # noqa: PLW0603
    # In an elastic job the lists differ: a new worker passes sets, and rejoining workers do not.
    compares_sets = static_sets and not is_elastic()
    agreement = f"process_sets={[each.ranks for each in static_sets]}" if compares_sets else ""
    try:
        _native.init(agreement, *membership)
    except RemovedFromJob as removal:
        print(removal.reason, file=sys.stderr)
        raise
    global_process_set.ranks = list(range(size()))
    register(global_process_set, 0)
    if is_elastic():
        _elastic_rank = rank()
        # Update the variables for native code and child processes. As in Horovod, os.environ keeps
        # the initial values.
        for name, value in zip(_LAYOUT_VARIABLES, _native.layout()):
            os.putenv(f"HOROVOD_{name}", str(value))


def shutdown() -> None:
    """Leave the job, and invalidate all handles and process sets.

    Operations that not every rank has started fail, on this rank and on the others. It is safe to
    call this before `init`, or twice.
    """
    global _shutdowns  # noqa: PLW0603
    _shutdowns += 1
    _native.shutdown()
    forget_process_sets()


def rejoin() -> None:
    """Leave the job and join it again, as after a change of workers."""
    shutdown()
    init()


def count_shutdowns() -> int:
    """Return how often `shutdown` has been called. Each call invalidates all handles."""
    return _shutdowns


def is_initialized() -> bool:
    """Return True between `init` and this process's own `shutdown`."""
    return _native.is_initialized()


def is_elastic() -> bool:
    """Return whether the launcher may add and remove workers."""
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def last_elastic_rank() -> int | None:
    """Return this process's latest rank in an elastic job, even after `shutdown`, or else None."""
    return _elastic_rank


def _read_process_sets(
    process_sets: Iterable[ProcessSet] | str | None, comm: Any
) -> list[ProcessSet]:
    """Check the `process_sets` argument of `init`, and return it as a list."""
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
        # Sets are always dynamic. The variable is only for scripts that read it.
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = "1"
        return []
    listed = list(process_sets or ())
    for each in listed:
        if not isinstance(each, ProcessSet):
            raise ValueError(f"process_sets must hold ProcessSet objects, not {each!r}")
        if each.mpi_comm is not None and not is_communicator(comm):
            raise NotImplementedError(
                "A process set of an MPI communicator needs comm= to be a communicator too"
            )
    return listed


def _awaits_registration(process_set: ProcessSet) -> bool:
    """Return whether a set still needs an id. The set of a null communicator never gets one."""
    return process_set.process_set_id is None and not _is_null(process_set.mpi_comm)


def _resolve_communicators(listed: list[ProcessSet], comm: Any) -> list[ProcessSet]:
    """Return the sets to register. A split communicator is replaced by all of its parts."""
    if not is_communicator(comm):
        return listed
    split = [each for each in listed if each.mpi_comm is not None]
    for each in split:
        each.ranks = _ranks_within(each.mpi_comm, comm)
    # Use a single allgather for the whole list, so that no rank hangs if the lengths differ.
    by_rank = comm.allgather([each.ranks for each in split])
    counts = [len(parts) for parts in by_rank]
    if len(set(counts)) > 1:
        raise ValueError(
            "Horovod initialization failed: every rank must list as many process sets of "
            f"communicators, but in rank order they list {counts}"
        )
    columns = zip(*by_rank)
    resolved = []
    for each in listed:
        if each.mpi_comm is None:
            resolved.append(each)
            continue
        parts = sorted({tuple(part) for part in next(columns) if part})
        resolved += [each if list(part) == each.ranks else ProcessSet(part) for part in parts]
    return resolved


def _choose_for_elastic_job(listed: list[ProcessSet]) -> list[ProcessSet]:
    """Return the sets to register. Every rank calls this in every `init` of an elastic job.

    A reset drops all process sets. So a new worker registers none if older workers are present.
    """
    by_rank = allgather_object([each.ranks for each in listed], "process sets of init")
    if not all(by_rank):
        return []
    if any(theirs != by_rank[0] for theirs in by_rank):
        raise ValueError(f"every rank must list the same process sets, but they list {by_rank}")
    # Only warn about sets that do not fit, since a worker may have died before this point.
    everybody = list(range(size()))
    unfit = [s for s in listed if s.ranks and (s.ranks[-1] >= size() or s.ranks == everybody)]
    for each in unfit:
        warnings.warn(f"{each} is not registered, since the job has {size()} ranks", stacklevel=3)
    return [each for each in listed if each not in unfit]


def _is_null(part: Any) -> bool:
    return part is not None and bool(part == sys.modules["mpi4py.MPI"].COMM_NULL)


def _ranks_within(part: Any, whole: Any) -> list[int] | None:
    if _is_null(part):
        return None
    members = list(range(part.Get_size()))
    translate = sys.modules["mpi4py.MPI"].Group.Translate_ranks
    return sorted(translate(part.Get_group(), members, whole.Get_group()))
