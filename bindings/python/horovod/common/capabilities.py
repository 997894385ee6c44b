"""Which communication libraries this build has, and which are in use. Valid before `init`."""

from horovod.common.process_sets import global_process_set


def gloo_built() -> bool:
    """Return True: Gloo is part of every build."""
    return True


def gloo_enabled() -> bool:
    """Return whether the job runs in Gloo mode, as it does from the first `init` on."""
    return bool(global_process_set.ranks)


def mpi_built() -> bool:
    """Return False: this build does not use MPI."""
    return False


def mpi_enabled() -> bool:
    """Return False: this build does not use MPI."""
    return False


def mpi_threads_supported() -> bool:
    """Raise ValueError, since the question has an answer only when MPI is in use."""
    raise ValueError("MPI is not enabled; check hvd.mpi_enabled() first")


def nccl_built() -> int:
    """Return NCCL's version code, which is 0 because this build has no NCCL backend."""
    return 0


def cuda_built() -> bool:
    """Return False: this build takes CPU tensors only."""
    return False


def rocm_built() -> bool:
    """Return False: this build takes CPU tensors only."""
    return False


def ddl_built() -> bool:
    """Return False: IBM's DDL is not used."""
    return False


def ccl_built() -> bool:
    """Return False: Intel's oneCCL is not used."""
    return False
