"""The rank and size queries. Each raises ValueError unless Horovod is initialized."""

from horovod import _native


def rank() -> int:
    """Return this process's rank in the job, from 0 to `size() - 1`."""
    return _native.layout()[0]


def size() -> int:
    """Return the number of processes in the job."""
    return _native.layout()[1]


def local_rank() -> int:
    """Return this process's rank on its host, from 0 to `local_size() - 1`.

    Scripts use it to pick a GPU.
    """
    return _native.layout()[2]


def local_size() -> int:
    """Return the number of processes on this host."""
    return _native.layout()[3]


def cross_rank() -> int:
    """Return this process's index among those with the same local rank, one on each host."""
    return _native.layout()[4]


def cross_size() -> int:
    """Return the number of processes in the job that have this process's local rank."""
    return _native.layout()[5]


def is_homogeneous() -> bool:
    """Return whether every host runs the same number of processes."""
    return bool(_native.layout()[6])
