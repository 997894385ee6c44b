"""Reads the `process_sets` argument of `init`, and registers them."""

from __future__ import annotations

import os
import sys
from typing import Any, Iterable

from horovod.common.membership import is_communicator
from horovod.common.process_sets import ProcessSet


def read_process_sets(
    process_sets: Iterable[ProcessSet] | str | None, comm: Any
) -> list[ProcessSet]:
    """Return the sets that the caller has listed."""
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f'process_sets must be a list or "dynamic", not {process_sets!r}')
        os.environ["HOROVOD_DYNAMIC_PROCESS_SETS"] = (
            "1"  # Scripts read it. Sets are always dynamic.
        )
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


def resolve_communicators(listed: list[ProcessSet], comm: Any) -> list[ProcessSet]:
    """Return the sets to register. A communicator that was split stands for all of its parts."""
    resolved = []
    for each in listed:
        if each.mpi_comm is None:
            resolved.append(each)
            continue
        each.ranks = _ranks_within(each.mpi_comm, comm)
        parts = sorted({tuple(part) for part in comm.allgather(each.ranks) if part})
        resolved += [each if list(part) == each.ranks else ProcessSet(part) for part in parts]
    return resolved


def _ranks_within(part: Any, whole: Any) -> list[int] | None:
    mpi = sys.modules["mpi4py.MPI"]
    if part == mpi.COMM_NULL:
        return None
    members = list(range(part.Get_size()))
    return sorted(mpi.Group.Translate_ranks(part.Get_group(), members, whole.Get_group()))
