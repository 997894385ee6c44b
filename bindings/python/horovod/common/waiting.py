"""Waiting: for an asynchronous operation, or for the other ranks."""

from __future__ import annotations

import contextlib
from typing import Any, Sequence

from horovod import _native
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, check_process_set, global_process_set


def poll(handle: int) -> bool:
    """Return whether an operation has finished or failed, so that `synchronize` will not wait.

    Raises:
        ValueError: The handle is unknown, or has been synchronized.
    """
    return _native.poll(handle)


def synchronize(handle: int) -> Any:
    """Wait for an operation and return its output, or None if the handle is unknown.

    This consumes the handle, unless the wait is interrupted. Other threads keep running.

    Raises:
        HorovodInternalError: The operation failed.
        ValueError: Another thread is waiting for this handle.
    """
    try:
        outcome = _native.wait(handle)
    except HorovodInternalError:
        _native.release(handle)
        raise
    if outcome is None:
        return None
    finish, results = outcome
    output = finish(*results)
    _native.release(handle)  # Last, so that a call that was interrupted can be repeated.
    return output


def synchronize_all(handles: Sequence[int]) -> None:
    """Wait for every handle, and only then raise the first error: no buffer is left in use."""
    # The waits come first, so that what a signal handler raises in them is not held back.
    for handle in handles:
        with contextlib.suppress(HorovodInternalError):
            _native.wait(handle)
    errors = []
    for handle in handles:
        try:
            synchronize(handle)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def barrier(process_set: ProcessSet = global_process_set) -> None:
    """Wait until every rank has called this. It does not wait for asynchronous operations."""
    check_process_set(process_set)
    _native.barrier((), None, "barrier", None)
