"""Reads the `process_sets` argument of `init`, and registers them."""

from __future__ import annotations

import os
import sys
import warnings
from typing import Any, Iterable

from horovod.common.layout import size
from horovod.common.membership import is_communicator
from horovod.common.objects import allgather_object
from horovod.common.process_sets import ProcessSet


def read_process_sets(
    process_sets: Iterable[ProcessSet] | str | None, comm: Any
) -> list[ProcessSet]:
    """Return the sets that the caller has listed."""
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
        # Only for the scripts that read it: sets are always dynamic.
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


def awaits_registration(process_set: ProcessSet) -> bool:
    """Return whether a set has no id yet. That of a null communicator never gets one."""
    return process_set.process_set_id is None and not _is_null(process_set.mpi_comm)


def resolve_communicators(listed: list[ProcessSet], comm: Any) -> list[ProcessSet]:
    """Return the sets to register. A communicator that was split stands for all of its parts."""
    if not is_communicator(comm):
        return listed
    split = [each for each in listed if each.mpi_comm is not None]
    for each in split:
        each.ranks = _ranks_within(each.mpi_comm, comm)
    # One exchange however long the list is, so that lists that differ leave nobody waiting.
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


def choose_for_elastic_job(listed: list[ProcessSet]) -> list[ProcessSet]:
    """Return the sets to register. Every rank calls this in every `init` of an elastic job.

    A reset drops the sets, so a new worker that meets older ones goes without them too.
    """
    by_rank = allgather_object([each.ranks for each in listed], "process sets of init")
    if not all(by_rank):
        return []
    if any(theirs != by_rank[0] for theirs in by_rank):
        raise ValueError(f"every rank must list the same process sets, but they list {by_rank}")
    # The size is not the script's choice: a worker may have died on the way here.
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
