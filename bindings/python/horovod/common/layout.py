"""Where this process is in the job. Each query raises ValueError unless Horovod is initialized."""

from horovod import _native


def rank() -> int:
    """Return this process's number in the job, from 0 to `size() - 1`."""
    return _native.layout()[0]


def size() -> int:
    """Return the number of processes in the job."""
    return _native.layout()[1]


def local_rank() -> int:
    """Return this process's number among those of its host."""
    return _native.layout()[2]


def local_size() -> int:
    """Return the number of processes on this host."""
    return _native.layout()[3]


def cross_rank() -> int:
    """Return this process's number among those that have its local rank."""
    return _native.layout()[4]


def cross_size() -> int:
    """Return the number of processes that have this one's local rank."""
    return _native.layout()[5]


def is_homogeneous() -> bool:
    """Return whether every host runs the same number of processes."""
    return bool(_native.layout()[6])
