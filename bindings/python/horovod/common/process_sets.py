"""Sets of ranks that run collectives among themselves."""

from __future__ import annotations

from typing import Iterable

from horovod import _native


class ProcessSet:
    """A set of ranks. Operations accept only `global_process_set`, which holds them all."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        ranks = list(ranks_or_comm) if isinstance(ranks_or_comm, Iterable) else None
        if ranks is None or not all(isinstance(rank, int) for rank in ranks):
            raise ValueError(f"A ProcessSet is made of Python ints, not of {ranks_or_comm!r}")
        self.ranks = sorted(ranks)
        self.process_set_id: int | None = None
        self.mpi_comm = None

    def size(self) -> int | None:
        """Return the number of members, or None if the set is not registered."""
        if self.process_set_id is None:
            return None
        _own_rank()  # Raises unless Horovod is initialized.
        return len(self.ranks)

    def rank(self) -> int | None:
        """Return this process's position among the members, or None if not registered."""
        return None if self.process_set_id is None else self.ranks.index(_own_rank())

    def included(self) -> bool:
        """Return whether this process is a member."""
        return _own_rank() in self.ranks

    def __str__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )


global_process_set = ProcessSet([])
global_process_set.process_set_id = 0


def check_process_set(process_set: ProcessSet) -> None:
    """Raise unless operations can run in `process_set`."""
    if process_set is not global_process_set:
        raise ValueError(
            f"{process_set} does not exist, or has not been registered; "
            "only hvd.global_process_set is supported"
        )


def _own_rank() -> int:
    return _native.layout()[0]
