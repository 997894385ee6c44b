"""Elastic training: state, commits and the retry loop that all frameworks build on."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import pickle
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ContextManager,
    Iterable,
    Iterator,
    Sequence,
    TypeVar,
    cast,
)

from horovod import _native
from horovod.common.agreement import on_any_rank
from horovod.common.durable import File, Writer
from horovod.common.exceptions import (
    HorovodInternalError,
    HostsUpdatedInterrupt,
    PermanentHorovodInternalError,
)
from horovod.common.gpus import confirm_gpu_results
from horovod.common.life_cycle import is_elastic, is_initialized
from horovod.common.pickling import Pickler, dumps
from horovod.common.resume import Export, Resumer
from horovod.data.prefetcher import invalidate_prefetched

__all__ = ["HorovodInternalError", "HostsUpdatedInterrupt", "ObjectState", "State", "run_fn"]

_Result = TypeVar("_Result")

# The values are those of hvd.h.
_HOSTS_REMOVED, _HOSTS_ADDED = 1, 2
_STATE_SYNCED, _STATE_COMMITTED = 1, 2
_STATE_FILE = "state.pickle"


class State:
    """The base class of training state that survives a change of workers.

    A subclass defines `save`, `restore` and `sync`.

    Args:
        bcast_object: A function that returns rank 0's argument on every rank.
        get_rank: A function that returns this process's rank.
    """

    _resumer: Resumer | None = None  # Set inside `run`, in a job with --resume-dir.
    _is_loaded_by_all = False  # Otherwise rank 0 loads a stored commit, and `sync` spreads it.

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
        resumer = self._resumer
        with resumer.committing() if resumer else contextlib.nullcontext():
            # Make sure that all peers are alive. One that aborted its GPU kernel may have sent
            # garbage to ours before its failure was reported here.
            votes = on_any_rank("results are sound", *(resumer.votes() if resumer else [True]))
            self.save()
            if resumer:
                resumer.after_save(*votes)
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

    def export_snapshot(self) -> Any:
        """Return a picklable copy of what a subclass's own `save` has kept, for --resume-dir."""

    def import_snapshot(self, exported: Any) -> None:
        """Take a result of `export_snapshot` as the snapshot. A call of `restore` follows."""

    def _begin_call(self) -> None:
        """Note that the script has made the state as it is now, and so would after a restart."""

    def _end_call(self, resumer: Resumer, result: object) -> None:
        """Commit what the function has left, so that a restart need not call it again."""
        with contextlib.suppress(HorovodInternalError), resumer.committing():
            on_any_rank("returning", True)
            self.save()
            resumer.after_last_save(result)
            on_any_rank("returned", True)

    def _is_storable(self) -> bool:
        """Return False while the snapshot has values that only this rank has."""
        return True

    def _export(self, is_root: bool) -> Export:
        """Return the files that hold this rank's part of the snapshot."""
        if not is_root:
            return Export({})
        record = {**self._identity(), "saved": self._saved(), "exported": self.export_snapshot()}
        write: Writer = lambda stream: Pickler(stream).dump(record)  # noqa: E731
        return Export({_STATE_FILE: write})

    def _import(self, is_root: bool, folder: Path, files: Sequence[File]) -> None:
        """Load what `_export` has written, or raise. A sync follows."""
        if not (is_root or self._is_loaded_by_all):
            return
        with (folder / _STATE_FILE).open("rb") as stream:
            record = pickle.load(stream)
        for key, own in self._identity().items():
            if record[key] != own:
                raise ValueError(f"its state has the {key} {record[key]}, but this one has {own}")
        self._load(record["saved"], folder)
        self.import_snapshot(record["exported"])
        self.restore()

    def _identity(self) -> dict[str, Any]:
        """Return what a stored state must have in common with this one."""
        return {"kind": "State", "names": []}

    def _saved(self) -> Any:
        """Return the snapshot of Roundel's own classes. Nothing in it may change afterwards."""

    def _load(self, saved: Any, folder: Path) -> None:
        """Take a result of `_saved` as the snapshot, or raise if it is of another model."""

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

    def _identity(self) -> dict[str, Any]:
        return {"kind": "ObjectState", "names": sorted(self._saved_state)}

    def _saved(self) -> Any:
        return self._saved_state

    def _load(self, saved: Any, folder: Path) -> None:
        self._saved_state = saved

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
    def run(state: State, *args: Any, **kwargs: Any) -> _Result:
        with _resuming(state) as resumer:
            return run_to_the_end(state, resumer, lambda: func(state, *args, **kwargs))

    def run_to_the_end(
        state: State, resumer: Resumer | None, call: Callable[[], _Result]
    ) -> _Result:
        needs_sync, was_reset = True, False
        while True:
            try:
                with translating():
                    if was_reset:
                        state.on_reset()
                    if resumer:
                        resumer.before_sync()
                    # The ranks may disagree: one got an error where another got the interrupt, or
                    # one is new. If any needs to sync, all do.
                    if on_any_rank("sync", needs_sync)[0]:
                        state.sync()
                    if resumer:
                        resumer.after_sync()
                    _report(_STATE_SYNCED)
                    if resumer and resumer.has_finished:
                        return cast(_Result, resumer.load_result())
                    result = call()
                    confirm_gpu_results()
                    if resumer:
                        state._end_call(resumer, result)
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

    return run


@contextlib.contextmanager
def _resuming(state: State) -> Iterator[Resumer | None]:
    """Give the state a Resumer, if the job has --resume-dir and no outer call has done so."""
    if not Resumer.is_wanted() or state._resumer is not None:
        yield None
        return

    def is_own(method: str) -> bool:
        return not getattr(type(state), method).__module__.startswith("horovod.")

    hooks = is_own("export_snapshot"), is_own("import_snapshot")
    if not all(hooks) and (any(hooks) or (is_own("save") and is_own("restore"))):
        raise TypeError(
            f"--resume-dir cannot tell where {type(state).__name__} keeps the snapshot of its own "
            "save and restore. Define export_snapshot and import_snapshot too"
        )
    state._begin_call()
    state._resumer = Resumer(state)
    try:
        with state._resumer.running():
            yield state._resumer
    finally:
        del state._resumer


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


def check_shapes(stored: Sequence[Any], variables: Sequence[Any]) -> None:
    """Raise ValueError unless these stored arrays fit the variables of TensorFlow or Keras."""
    other = "it is the state of another model"
    if len(stored) != len(variables):
        raise ValueError(f"{other}, with {len(stored)} variables in place of {len(variables)}")
    for array, variable in zip(stored, variables):
        shape = tuple(getattr(array, "shape", ()))
        fits = getattr(variable.shape, "is_compatible_with", variable.shape.__eq__)
        if not fits(shape):
            raise ValueError(
                f"{other}, where '{variable.name}' has the shape {shape} in place of "
                f"{variable.shape}"
            )


def _report(event: int) -> None:
    if is_initialized():
        _native.report_state(event)


def _copy_of(values: dict[str, Any]) -> dict[str, Any]:
    try:
        return copy.deepcopy(values)
    except RuntimeError:  # PyTorch cannot deep-copy a tensor with autograd history, such as a loss.
        pickled: dict[str, Any] = pickle.loads(dumps(values))
        return pickled
