"""Queries about the available communication libraries. They may be called before `init`."""

import functools
import subprocess

from horovod import _native
from horovod.common.gpus import offer_nccl_wheels
from horovod.common.process_sets import global_process_set

_MPIRUN_MARKS = b"Open MPI", b"OpenRTE", b"IBM Spectrum MPI", b"MPICH", b"HYDRA", b"Intel(R) MPI"


def gloo_built() -> bool:
    """Return True: Gloo is part of every build."""
    return True


def gloo_enabled() -> bool:
    """Return whether the job runs in Gloo mode, which is always so after the first `init`."""
    return bool(global_process_set.ranks)


@functools.lru_cache(maxsize=None)
def mpi_built() -> bool:
    """Return whether `horovodrun --mpi` can work, that is, the PATH has a supported mpirun."""
    try:
        mpirun = subprocess.run(
            ["mpirun", "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError:
        return False
    return any(mark in mpirun.stdout + mpirun.stderr for mark in _MPIRUN_MARKS)


def mpi_enabled() -> bool:
    """Return False: MPI may start the ranks, but Roundel never sends tensors through it."""
    return False


def mpi_threads_supported() -> bool:
    """Raise ValueError, as Horovod does when MPI is not enabled."""
    raise ValueError("MPI is not enabled; check hvd.mpi_enabled() first")


def nccl_built() -> int:
    """Return the version code of the NCCL that would be used, such as 21605, or 0 for none."""
    offer_nccl_wheels()
    return _native.nccl_version()


def cuda_built() -> bool:
    """Return whether NCCL is found. Without it, CUDA tensors go through host memory."""
    return nccl_built() != 0


def rocm_built() -> bool:
    """Return False: AMD's GPUs are not supported."""
    return False


def ddl_built() -> bool:
    """Return False: IBM's DDL is not used."""
    return False


def ccl_built() -> bool:
    """Return False: Intel's oneCCL is not used."""
    return False
