"""Training that goes on when workers come and go. The frameworks' `elastic` modules build on it."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import pickle
from typing import TYPE_CHECKING, Any, Callable, ContextManager, Iterable, TypeVar

from horovod import _native
from horovod.common.agreement import on_any_rank
from horovod.common.exceptions import (
    HorovodInternalError,
    HostsUpdatedInterrupt,
    PermanentHorovodInternalError,
)
from horovod.common.gpus import confirm_gpu_results
from horovod.common.life_cycle import is_elastic, is_initialized
from horovod.common.pickling import dumps
from horovod.data.prefetcher import outdate_read_ahead

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt", "ObjectState", "State", "run_fn"]

_Result = TypeVar("_Result")

# The values are those of hvd.h.
_HOSTS_REMOVED, _HOSTS_ADDED = 1, 2
_STATE_SYNCED, _STATE_COMMITTED = 1, 2


class State:
    """What must survive a change of workers. A subclass defines `save`, `restore` and `sync`.

    Args:
        bcast_object: Returns rank 0's argument on every rank.
        get_rank: Returns this process's rank.
    """

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._host_updates: collections.deque[int] = collections.deque()
        self._reset_callbacks: list[Callable[[], object]] = []

    def commit(self) -> None:
        """Make the present values those that a failure goes back to, then `check_host_updates`.

        Every rank calls it at the same point. Once it has ended on any, all have saved.
        """
        confirm_gpu_results()
        # A peer that has aborted its kernel may have fed ours garbage before we heard of it.
        on_any_rank("results are sound", True)
        self.save()
        try:
            self.check_host_updates()
        except HostsUpdatedInterrupt:
            _report(_STATE_COMMITTED)
            raise
        _report(_STATE_COMMITTED)

    def check_host_updates(self) -> None:
        """Let workers come or go here, without saving. Every rank calls it at the same point.

        Raises:
            HostsUpdatedInterrupt: On all ranks, if any has been told of a change.
        """
        changes = _native.host_updates() if is_initialized() else 0
        while self._host_updates:
            changes |= self._host_updates.popleft()
        removed, added = on_any_rank(
            "commit", bool(changes & _HOSTS_REMOVED), bool(changes & _HOSTS_ADDED)
        )
        if removed or added:
            confirm_gpu_results()  # The present values outlive the reset.
            needs_sync = self._hand_over(removed)
            raise HostsUpdatedInterrupt(skip_sync=not (added or needs_sync))

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Note a change for the next check, from any thread. The launcher does not need this.

        Args:
            timestamp: Has no effect.
            update_res: 1 if hosts were removed, plus 2 if some were added.
        """
        self._host_updates.append(int(update_res))

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Have these called after each change of workers, on those that were there before."""
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Forget the changes that were noted, and call `reset` and the callbacks."""
        self._host_updates.clear()
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def save(self) -> None:
        """Take a snapshot, without talking to other ranks."""
        raise NotImplementedError(f"{type(self).__name__} must define save")

    def restore(self) -> None:
        """Go back to the snapshot, without talking to other ranks."""
        raise NotImplementedError(f"{type(self).__name__} must define restore")

    def sync(self) -> None:
        """Give every rank the values of rank 0, and only then replace the snapshot."""
        raise NotImplementedError(f"{type(self).__name__} must define sync")

    def reset(self) -> None:
        """Adapt to a new rank and size. By default there is nothing to do."""

    def _hand_over(self, are_hosts_leaving: bool) -> bool:
        """Pass on what only this rank has, while all are still there. Return whether it had any."""
        return False


class ObjectState(State):
    """A state of Python values. Each keyword becomes an attribute, and only those are tracked."""

    def __init__(
        self, bcast_object: Callable[..., Any], get_rank: Callable[[], int], **kwargs: Any
    ) -> None:
        super().__init__(bcast_object, get_rank)
        self._adopt(kwargs)
        confirm_gpu_results()
        self._saved_state = _copy_of(kwargs)

    def save(self) -> None:
        """Take a deep copy of the values."""
        confirm_gpu_results()
        self._take_snapshot()

    def restore(self) -> None:
        """Set the attributes to copies of the saved values."""
        self._adopt(_copy_of(self._saved_state))

    def sync(self) -> None:
        """Give every rank the present values of rank 0, and save them."""
        # A failure must go back to these values: they may be newer than the snapshot, as when a
        # checkpoint has just been loaded.
        confirm_gpu_results()
        self._take_snapshot()
        self._receive_values()
        confirm_gpu_results()
        self._take_snapshot()

    # Apart from `save`, which a subclass may extend to do what only a commit should.
    def _take_snapshot(self) -> None:
        self._saved_state = _copy_of(self._values())

    def _receive_values(self) -> None:
        self._adopt(self._bcast_object(self._values()))

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._saved_state}

    def _adopt(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            if hasattr(State, name):
                raise ValueError(f"A state has a method '{name}', so name the value otherwise")
            setattr(self, name, value)

    # For type checkers, which cannot know the keywords.
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...


def run_fn(
    func: Callable[..., _Result],
    reset: Callable[[], object],
    translating: Callable[[], ContextManager[object]] = contextlib.nullcontext,
) -> Callable[..., _Result]:
    """Return a function that calls `func(state, ...)` again after each change of workers.

    Args:
        func: Trains from wherever `state` says, and commits it now and then.
        reset: Leaves the job and joins it again.
        translating: Turns a framework's own errors into HorovodInternalError.
    """

    @functools.wraps(func)
    def run_to_the_end(state: State, *args: Any, **kwargs: Any) -> _Result:
        needs_sync, was_reset = True, False
        while True:
            try:
                with translating():
                    if was_reset:
                        state.on_reset()
                    # One rank may have had an error where another had the interrupt, or be new.
                    if on_any_rank("sync", needs_sync)[0]:
                        state.sync()
                    _report(_STATE_SYNCED)
                    result = func(state, *args, **kwargs)
                    confirm_gpu_results()
                    return result
            except PermanentHorovodInternalError:
                raise
            except HorovodInternalError as error:
                if not _recover(state, reset, error):
                    raise
                needs_sync = True
            except HostsUpdatedInterrupt as interrupt:
                reset()
                needs_sync = not interrupt.skip_sync
            was_reset = True
            outdate_read_ahead()

    return run_to_the_end


def _recover(state: State, reset: Callable[[], object], error: HorovodInternalError) -> bool:
    """Return False if a job that is not elastic has lost a rank, which `error` explains best."""
    if error.job_has_failed and not is_elastic():
        return False
    state.restore()
    try:
        reset()
    except HorovodInternalError:
        if is_elastic():
            raise
        return False
    return True


def _report(event: int) -> None:
    if is_initialized():
        _native.report_state(event)


def _copy_of(values: dict[str, Any]) -> dict[str, Any]:
    try:
        return copy.deepcopy(values)
    except RuntimeError:  # PyTorch refuses a tensor that has a history, such as a loss.
        pickled: dict[str, Any] = pickle.loads(dumps(values))
        return pickled
