"""Reads the `comm` argument of `init`, which says who forms the job."""

from __future__ import annotations

import array
import os
import sys
from typing import Any, Callable, NamedTuple

from horovod.common.mpi_world import is_whole_job


class Circle(NamedTuple):
    """Processes that another library has grouped. `broadcast` returns the bytes of rank 0."""

    rank: int
    size: int
    broadcast: Callable[[bytes], bytes]


def is_communicator(value: object) -> bool:
    """Return whether `value` is one of mpi4py's."""
    # Whoever has one has imported this, and importing it ourselves would start MPI.
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(value, mpi.Comm)


def read_comm(comm: Any) -> tuple[Any, ...]:
    """Return the arguments for the extension's `init`."""
    if isinstance(comm, Circle):
        return b"", *comm
    if is_communicator(comm):
        _check_communicator(comm, sys.modules["mpi4py.MPI"])
        if is_whole_job(comm):  # Then the ranks meet at the launcher, which watches over them.
            return (b"",)
        return b"", comm.Get_rank(), comm.Get_size(), comm.bcast
    if comm is not None and not isinstance(comm, (list, tuple, range)):
        raise ValueError(
            f"comm must be a list of ranks or an mpi4py communicator, not {type(comm).__name__}"
        )
    try:
        return (array.array("i", comm or ()).tobytes(),)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"comm holds something that is no rank: {error}") from None


def _check_communicator(comm: Any, mpi: Any) -> None:
    if comm == mpi.COMM_NULL or comm.Is_inter():
        raise ValueError("comm must be an intracommunicator that this process is a member of")
    if mpi.COMM_WORLD.Get_size() == 1 and os.environ.get("HOROVOD_SIZE", "1") not in ("", "1"):
        raise ValueError(
            "comm is an MPI communicator, but to MPI this process is alone. That is so in an "
            "elastic job, with HOROVOD_MPI_WORLD=0, and for Open MPI where libpmix.so.2 is not "
            "found. Set HOROVOD_PMIX_LIB to it, use `horovodrun --mpi`, or pass a list of ranks"
        )
