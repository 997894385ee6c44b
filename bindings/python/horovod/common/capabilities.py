"""Which communication libraries this build has, and which are in use. Valid before `init`."""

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
    """Return whether the job runs in Gloo mode, as it does from the first `init` on."""
    return bool(global_process_set.ranks)


@functools.lru_cache(maxsize=None)
def mpi_built() -> bool:
    """Return whether `horovodrun --mpi` can work: whether the PATH has an mpirun that it knows."""
    try:
        mpirun = subprocess.run(
            ["mpirun", "--version"], stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError:
        return False
    return any(mark in mpirun.stdout + mpirun.stderr for mark in _MPIRUN_MARKS)


def mpi_enabled() -> bool:
    """Return False: MPI may start the ranks, but carries none of their operations."""
    return False


def mpi_threads_supported() -> bool:
    """Raise ValueError, since the question has an answer only when MPI is in use."""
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
