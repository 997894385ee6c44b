"""Waiting for asynchronous operations, and for the other ranks."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Sequence

from horovod import _native
from horovod.common.exceptions import HorovodInternalError
from horovod.common.process_sets import ProcessSet, global_process_set, id_of

_joins = 0


def poll(handle: int) -> bool:
    """Return whether an operation has finished or failed, so that `synchronize` will not block.

    Args:
        handle: The result of an asynchronous call, such as `allreduce_async`.

    Raises:
        ValueError: The handle is unknown, or has been synchronized.
    """
    return _native.poll(handle)


def synchronize(handle: int) -> Any:
    """Wait for an asynchronous operation and return its output, or None for an unknown handle.

    The handle is invalid afterwards, unless the wait was interrupted. Other threads keep running.
    The output of an operation on a GPU is ready for use on the current stream.

    Args:
        handle: The result of an asynchronous call, such as `allreduce_async`.

    Raises:
        HorovodInternalError: The operation failed.
        ValueError: Another thread is waiting for this handle.
    """
    output = _native.collect(handle)
    if output is not None:
        return output
    try:
        outcome = _native.wait(handle)
    except HorovodInternalError:
        _native.release(handle)
        raise
    if outcome is None:
        return None
    finish, results, gpu_buffers = outcome
    for buffer in gpu_buffers:
        buffer[0].end()
    output = finish(*results)
    _native.release(handle)  # Release last, so that an interrupted call can be repeated.
    return output


def synchronize_all(handles: Sequence[int]) -> None:
    """Wait for every handle before raising the first error, so that no buffer is still in use."""
    # Wait in a separate loop, so that an exception from a signal handler propagates at once.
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
    """Wait until every member of `process_set` has called `barrier`.

    It does not wait for asynchronous operations that are in flight.
    """
    _native.barrier((), None, "barrier", None, id_of(process_set))


def join(device: int = -1) -> int:
    """Signal that this rank has run out of data, and wait until every rank has called `join`.

    Meanwhile the other ranks' allreduces continue. This rank contributes nothing to them, but still
    counts in the divisor of `Average`. Their barriers do not wait for it, and their other
    collectives fail. `join` applies only to the global process set.

    Args:
        device: Has no effect. This rank takes part through the GPU that it used last, if any.

    Returns:
        The last rank to join, which is the same on every rank.
    """
    last_rank = join_in(global_process_set)
    record_join()
    return last_rank


def join_in(process_set: ProcessSet) -> int:
    """Like `join`, within a set. Call `record_join` afterwards if any rank has missed a step."""
    (last_rank,) = _native.join((), None, "join", None, id_of(process_set))
    return int.from_bytes(_native.to_bytes(last_rank), sys.byteorder)


def record_join() -> None:
    """Count a join that this rank has returned from."""
    global _joins  # noqa: PLW0603
    _joins += 1


def count_joins() -> int:
    """Return how many joins this rank has returned from."""
    return _joins
