"""Reads the `comm` argument of `init`, which says who forms the job.

Fits a program that uses mpi4py to the MPI world that horovodrun gives it.
"""

from __future__ import annotations

import array
import atexit
import importlib
import os
import sys
from typing import Any, Callable, NamedTuple

from horovod.common.crashes import has_crashed

_PLACE_VARIABLES = ("PMIX_SERVER_URI", "PMIX_NAMESPACE", "PMIX_RANK", "OMPI_MCA_schizo")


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
        if _is_whole_job(comm):  # Then the ranks meet at the launcher, which watches over them.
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


def _is_whole_job(comm: Any) -> bool:
    """Return whether a communicator has all of horovodrun's ranks, in their order."""
    if not _is_in_world():
        return False
    mpi = sys.modules["mpi4py.MPI"]
    return mpi.Comm.Compare(comm, mpi.COMM_WORLD) in (mpi.IDENT, mpi.CONGRUENT)


def keep_world_from_children() -> None:
    """Let processes that this rank starts from now on import mpi4py, each as a world of one.

    A data loader's workers do so when they import the main module. Open MPI would take each for
    this rank, whose place is taken. For MPICH, the agent can tell them apart.
    """
    if not _is_in_world() or not os.environ.get("PMIX_SERVER_URI3", "").startswith("hvd-agent."):
        return
    for name in [name for name in os.environ if name.startswith(_PLACE_VARIABLES)]:
        del os.environ[name]
    os.unsetenv("SLURM_STEP_ID")  # Or they would ask Slurm. os.environ keeps it.


def _is_in_world() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or "PMI_ID" not in os.environ or not mpi.Is_initialized() or mpi.Is_finalized():
        return False
    # An mpirun that a rank has started gives its own ranks one of these.
    if "MPI_LOCALNRANKS" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        return False
    return str(mpi.COMM_WORLD.Get_size()) == os.environ.get("HOROVOD_SIZE")


@atexit.register
def _abort_if_crashed() -> None:
    """Keep mpi4py from MPI_Finalize, where the rank would wait unnoticed for all the others."""
    if has_crashed() and _is_in_world():
        importlib.import_module("mpi4py.run").set_abort_status(1)
