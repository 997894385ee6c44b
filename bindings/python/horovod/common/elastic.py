"""Elastic training: state, commits and the retry loop that all frameworks build on."""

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
from horovod.data.prefetcher import invalidate_prefetched

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt", "ObjectState", "State", "run_fn"]

_Result = TypeVar("_Result")

# The values are those of hvd.h.
_HOSTS_REMOVED, _HOSTS_ADDED = 1, 2
_STATE_SYNCED, _STATE_COMMITTED = 1, 2


class State:
    """The base class of training state that survives a change of workers.

    A subclass defines `save`, `restore` and `sync`.

    Args:
        bcast_object: A function that returns rank 0's argument on every rank.
        get_rank: A function that returns this process's rank.
    """

    def __init__(self, bcast_object: Callable[..., Any], get_rank: Callable[[], int]) -> None:
        self._bcast_object = bcast_object
        self._rank = get_rank
        self._host_updates: collections.deque[int] = collections.deque()
        self._reset_callbacks: list[Callable[[], object]] = []

    def commit(self) -> None:
        """Save the current values as the point to roll back to, then call `check_host_updates`.

        Every rank must call this at the same point. Once it has returned on any rank, all ranks
        have saved.
        """
        confirm_gpu_results()
        # Make sure that all peers are alive. One that aborted its GPU kernel may have sent garbage
        # to ours before its failure was reported here.
        on_any_rank("results are sound", True)
        self.save()
        try:
            self.check_host_updates()
        except HostsUpdatedInterrupt:
            _report(_STATE_COMMITTED)
            raise
        _report(_STATE_COMMITTED)

    def check_host_updates(self) -> None:
        """Let workers join or leave now, without saving. Every rank calls it at the same point.

        Raises:
            HostsUpdatedInterrupt: On all ranks, if the hosts have changed. `run` handles it.
        """
        changes = _native.host_updates() if is_initialized() else 0
        while self._host_updates:
            changes |= self._host_updates.popleft()
        removed, added = on_any_rank(
            "commit", bool(changes & _HOSTS_REMOVED), bool(changes & _HOSTS_ADDED)
        )
        if removed or added:
            confirm_gpu_results()  # Training continues from the current values after the reset.
            needs_sync = self._send_local_state(removed)
            raise HostsUpdatedInterrupt(skip_sync=not (added or needs_sync))

    def on_hosts_updated(self, timestamp: float, update_res: int) -> None:
        """Report a change of hosts to the next `check_host_updates`, from any thread.

        Changes that horovodrun makes are noticed without this.

        Args:
            timestamp: Has no effect.
            update_res: 1 if hosts were removed, plus 2 if some were added.
        """
        self._host_updates.append(int(update_res))

    def register_reset_callbacks(self, callbacks: Iterable[Callable[[], object]]) -> None:
        """Register functions without arguments to call after each change of workers.

        They run only on the workers that were in the job before the change.
        """
        self._reset_callbacks.extend(callbacks)

    def on_reset(self) -> None:
        """Clear the pending host updates, and call `reset` and the reset callbacks."""
        self._host_updates.clear()
        self.reset()
        for callback in self._reset_callbacks:
            callback()

    def save(self) -> None:
        """Take a snapshot of the values, without communicating with other ranks."""
        raise NotImplementedError(f"{type(self).__name__} must define save")

    def restore(self) -> None:
        """Roll back to the snapshot, without communicating with other ranks."""
        raise NotImplementedError(f"{type(self).__name__} must define restore")

    def sync(self) -> None:
        """Copy the values of rank 0 to every rank, and only then replace the snapshot."""
        raise NotImplementedError(f"{type(self).__name__} must define sync")

    def reset(self) -> None:
        """Adapt to a new rank and size. By default there is nothing to do."""

    def _send_local_state(self, are_hosts_leaving: bool) -> bool:
        """Back up state that only this rank has, before any rank leaves. Return whether it did."""
        return False


class ObjectState(State):
    """An elastic state that holds picklable Python values.

    Args:
        bcast_object: A function that returns rank 0's argument on every rank.
        get_rank: A function that returns this process's rank.
        **kwargs: The initial values. Each becomes an attribute. Only these attributes are saved,
            restored and synchronized.
    """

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
        """Copy the current values of rank 0 to every rank, and save them."""
        # Save first, so that a failure during the broadcast rolls back to the current values. They
        # may be newer than the snapshot, as when a checkpoint has just been loaded.
        confirm_gpu_results()
        self._take_snapshot()
        self._receive_values()
        confirm_gpu_results()
        self._take_snapshot()

    # This is separate from `save`, which a subclass may extend with work for commits only.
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
    """Wrap `func(state, ...)` so that it is called again after each change of workers.

    Args:
        func: Trains from the position in `state`, and commits the state now and then.
        reset: Leaves the job and joins it again.
        translating: Returns a context manager that turns a framework's own errors into
            HorovodInternalError.
    """

    @functools.wraps(func)
    def run_to_the_end(state: State, *args: Any, **kwargs: Any) -> _Result:
        needs_sync, was_reset = True, False
        while True:
            try:
                with translating():
                    if was_reset:
                        state.on_reset()
                    # The ranks may disagree: one got an error where another got the interrupt, or
                    # one is new. If any needs to sync, all do.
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
            invalidate_prefetched()

    return run_to_the_end


def _recover(state: State, reset: Callable[[], object], error: HorovodInternalError) -> bool:
    """Roll back and rejoin. Return False if a static job has lost a rank, and cannot go on."""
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
    except RuntimeError:  # PyTorch cannot deep-copy a tensor with autograd history, such as a loss.
        pickled: dict[str, Any] = pickle.loads(dumps(values))
        return pickled
