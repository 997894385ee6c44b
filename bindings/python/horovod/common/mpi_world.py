"""Fits a program that uses mpi4py to the MPI world that horovodrun gives it."""

from __future__ import annotations

import atexit
import importlib
import os
import sys
from typing import Any

from horovod.common.crashes import has_crashed

_PLACE_VARIABLES = ("PMIX_SERVER_URI", "PMIX_NAMESPACE", "PMIX_RANK", "OMPI_MCA_schizo")


def is_whole_job(comm: Any) -> bool:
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
