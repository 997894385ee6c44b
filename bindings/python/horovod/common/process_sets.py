"""Process sets: subsets of the ranks that run collectives independently of the other ranks."""

from __future__ import annotations

from array import array
from typing import Any, Callable, Iterable, Sequence

from horovod import _native
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank, size
from horovod.common.membership import is_communicator

_INT32_LIMIT = 2**31
_DUPLICATE = "duplicate process set"  # These words of the error are part of Horovod's interface.


class ProcessSet:
    """A subset of the job's ranks, which can be passed to a collective as `process_set`.

    Register it first, with `init(process_sets=...)` or `add_process_set`.

    Args:
        ranks_or_comm: The members' ranks in the job, or an mpi4py communicator.

    Attributes:
        process_set_id: The set's id, or None if it is not registered.
        ranks: The members' ranks in ascending order. For a communicator, None until `init`.
        mpi_comm: The communicator, or None.
    """

    def __init__(self, ranks_or_comm: Iterable[int] | Any) -> None:
        self.process_set_id: int | None = None
        self.ranks: list[int] | None = None
        self.mpi_comm: Any = None
        if is_communicator(ranks_or_comm):
            self.mpi_comm = ranks_or_comm
            return
        ranks = list(ranks_or_comm) if isinstance(ranks_or_comm, Iterable) else None
        if ranks is None or not all(isinstance(rank, int) for rank in ranks):
            raise ValueError(
                "A ProcessSet is made of Python ints or an mpi4py communicator, "
                f"not of {ranks_or_comm!r}"
            )
        self.ranks = sorted(ranks)

    def size(self) -> int | None:
        """Return the number of members, or None if the set is not registered."""
        if self.process_set_id is None or self.ranks is None:
            return None
        size()  # Raises unless Horovod is initialized.
        return len(self.ranks)

    def rank(self) -> int | None:
        """Return this process's index among the members, or None if the set is not registered."""
        if self.process_set_id is None or self.ranks is None:
            return None
        if not self.included():
            raise ValueError(f"Rank {rank()} is not part of {self}; check included() first")
        return self.ranks.index(rank())

    def included(self) -> bool | None:
        """Return whether this process is a member, or None while the ranks are unknown."""
        return None if self.ranks is None else rank() in self.ranks

    def __str__(self) -> str:
        return (
            f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks}, "
            f"mpi_comm={self.mpi_comm})"
        )

    __repr__ = __str__

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle the global set by name. It is often a default argument of a pickled function.
        if self is global_process_set:
            return "global_process_set"
        return super().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: object) -> ProcessSet:
        # A copy, as in a copied model, would keep an id that may later be reused for another set.
        return self


global_process_set = ProcessSet([])
"""The set of all ranks, which every collective uses by default."""
global_process_set.process_set_id = 0

_registered: dict[int, ProcessSet] = {0: global_process_set}
# The sets of `add_set_among`. They are kept apart, since the ranks do not all know the same ones.
_among_members: dict[int, ProcessSet] = {0: global_process_set}

# Functions to call with each set that has just been registered.
registration_hooks: list[Callable[[ProcessSet], None]] = []


def register(process_set: ProcessSet, identifier: int) -> None:
    """Record the id that the library has given to a set."""
    process_set.process_set_id = identifier
    _registered[identifier] = process_set
    for hook in registration_hooks:
        hook(process_set)


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Register a process set, and return it. All ranks of the job call this, in the same order.

    Args:
        process_set: A `ProcessSet`, or the ranks of its members. For ranks that form a registered
            set already, the result is that set.

    Raises:
        ValueError: On all ranks, if the set is invalid, the ranks' arguments differ, or a
            `ProcessSet` has the members of a registered one.
    """
    size()
    may_exist = not isinstance(process_set, ProcessSet)
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    if process_set.ranks is None:
        raise NotImplementedError(
            "A set of an MPI communicator can be registered only by init(comm=..., "
            "process_sets=...); pass its ranks instead"
        )
    _await_all_ranks()
    # Clamp to int32. The clamped rank is still invalid, so all ranks get the same error.
    ranks = (min(max(rank, -_INT32_LIMIT), _INT32_LIMIT - 1) for rank in process_set.ranks)
    try:
        identifier = _native.add_process_set(array("i", ranks).tobytes())
    except ValueError as error:
        # The library reports a duplicate only once all ranks have asked for the same members.
        if may_exist and _DUPLICATE in str(error):
            return next(each for each in _registered.values() if each.ranks == process_set.ranks)
        raise
    register(process_set, identifier)
    return process_set


def add_set_among(ranks: Sequence[int]) -> ProcessSet:
    """Return the set of these ranks, which only they call this for. It lasts until shutdown."""
    process_set = ProcessSet(ranks)
    process_set.process_set_id = _native.add_process_set_among(array("i", ranks).tobytes())
    return _among_members.setdefault(process_set.process_set_id, process_set)


def remove_process_set(process_set: ProcessSet) -> bool:
    """Unregister a process set. All ranks of the job call this, in the same order.

    Returns:
        True if the set was removed. False, without waiting for other ranks, for the global set or
            one that is not registered.
    """
    size()
    identifier = process_set.process_set_id
    if not identifier or _registered.get(identifier) is not process_set:
        return False
    _await_all_ranks()
    _native.remove_process_set(identifier)
    _registered.pop(identifier).process_set_id = None
    return True


def id_of(process_set: ProcessSet) -> int:
    """Return the id of a registered set, or raise ValueError."""
    if process_set is global_process_set:
        return 0
    identifier: Any = getattr(process_set, "process_set_id", None)
    known = _registered.get(identifier) or _among_members.get(identifier)
    if identifier is None or getattr(known, "ranks", 0) != process_set.ranks:
        raise ValueError(
            f"{process_set!r} does not exist, or has not been registered; "
            "pass it to init(process_sets=...) or add_process_set on every rank"
        )
    return int(identifier)


def set_with_id(identifier: int) -> ProcessSet:
    """Return the registered set that has this id."""
    return _registered[identifier]


def place_in(process_set: ProcessSet) -> tuple[int, int]:
    """Return this rank's index in the set and the set's size, to prepare an operation.

    A rank that is not a member gets index 0. The operation itself then raises the error.
    """
    id_of(process_set)
    if not _native.is_initialized():
        raise PermanentHorovodInternalError("Horovod has not been initialized; call init() first")
    ranks, own = process_set.ranks or [], rank()
    return (ranks.index(own) if own in ranks else 0), len(ranks)


def list_process_sets() -> dict[int, list[int]]:
    """Return the ranks of each registered set, by its id."""
    return {identifier: list(each.ranks or []) for identifier, each in sorted(_registered.items())}


def forget_process_sets() -> None:
    """Unregister all but the global set, as a shutdown does."""
    for sets in _registered, _among_members:
        for identifier in list(sets)[1:]:
            sets.pop(identifier).process_set_id = None


def _await_all_ranks() -> None:
    # Wait in a barrier first, because Ctrl-C can interrupt that but not the registration itself.
    _native.barrier((), None, "barrier", "before changing process sets", 0)
