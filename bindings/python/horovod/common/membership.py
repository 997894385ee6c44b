"""Reads the `comm` argument of `init`, and adapts to programs that use mpi4py."""

from __future__ import annotations

import array
import atexit
import importlib
import os
import sys
from typing import Any, Callable, NamedTuple

from horovod.common.crashes import has_crashed

_PLACE_VARIABLES = ("PMIX_SERVER_URI", "PMIX_NAMESPACE", "PMIX_RANK", "OMPI_MCA_schizo")


class ExternalGroup(NamedTuple):
    """A group that another library has formed. `broadcast` returns rank 0's bytes on every rank."""

    rank: int
    size: int
    broadcast: Callable[[bytes], bytes]


def is_communicator(value: object) -> bool:
    """Return whether `value` is an mpi4py communicator."""
    # Do not import mpi4py, which would initialize MPI. A caller with a communicator has done so.
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(value, mpi.Comm)


def read_comm(comm: Any) -> tuple[Any, ...]:
    """Return the arguments for the extension's `init`."""
    if isinstance(comm, ExternalGroup):
        return b"", *comm
    if is_communicator(comm):
        _check_communicator(comm, sys.modules["mpi4py.MPI"])
        if _is_whole_job(comm):  # Use the launcher's rendezvous server, which monitors the ranks.
            return (b"",)
        rank, size = comm.Get_rank(), comm.Get_size()
        return b"", rank, size, comm.bcast, lambda own: b"".join(comm.allgather(own))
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
    """Remove this rank's MPI identity from the environment, so that children can import mpi4py.

    A data loader's workers do so when they import the main module. Open MPI would mistake each of
    them for this rank, and fail. Without the variables, each gets an MPI world of its own. MPICH
    needs no help, since the agent can tell the processes apart.
    """
    if not _is_in_world() or not os.environ.get("PMIX_SERVER_URI3", "").startswith("hvd-agent."):
        return
    for name in [name for name in os.environ if name.startswith(_PLACE_VARIABLES)]:
        del os.environ[name]
    os.unsetenv("SLURM_STEP_ID")  # Otherwise Open MPI would ask Slurm. os.environ keeps the value.


def _is_in_world() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or "PMI_ID" not in os.environ or not mpi.Is_initialized() or mpi.Is_finalized():
        return False
    # These are set if this process was started by a nested mpirun, and not by horovodrun.
    if "MPI_LOCALNRANKS" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ:
        return False
    return str(mpi.COMM_WORLD.Get_size()) == os.environ.get("HOROVOD_SIZE")


@atexit.register
def _abort_if_crashed() -> None:
    """After a crash, have mpi4py abort. MPI_Finalize would silently wait for all other ranks."""
    if has_crashed() and _is_in_world():
        importlib.import_module("mpi4py.run").set_abort_status(1)
