"""Queues operations on MXNet's engine, which starts each when its inputs have been computed."""

from __future__ import annotations

import atexit
import ctypes
import itertools
import os
import weakref
from enum import IntEnum
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from mxnet.base import _LIB, check_call

from horovod import _native
from horovod.common import life_cycle, process_sets
from horovod.common.crashes import has_crashed
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.process_sets import ProcessSet, id_of, place_in
from horovod.mxnet.arrays import Buffer, code_of_type

_WAIT_SLICE_MILLISECONDS = 100  # How long a Ctrl-C can go unnoticed.

_bridge = ctypes.CDLL(str(Path(_native.__file__).with_name("libhvd_mxnet.so")))
_unnamed_counts: weakref.WeakKeyDictionary[ProcessSet, Iterator[int]] = weakref.WeakKeyDictionary()
# The process id and the number of shutdowns at the time of the latest operation.
_session: tuple[int, int] | None = None


class Kind(IntEnum):
    """The operations whose result shape is known at the call."""

    ALLREDUCE = 0
    BROADCAST = 1
    REDUCESCATTER = 2


class Call(NamedTuple):
    """An operation without its tensors."""

    kind: Kind
    scope: str
    name: str | None
    priority: int
    process_set: ProcessSet
    op: int = 0
    prescale: float = 1.0
    postscale: float = 1.0
    root: int = 0

    def push(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        """Queue the operation on the engine."""
        place_in(self.process_set)
        if not inputs:
            return
        _enter_session()
        scope, name = self.scope, self.name
        if not name:
            # The engine may start operations in any order, so use the order of the calls as the
            # name.
            count = _unnamed_counts.setdefault(self.process_set, itertools.count())
            scope, name = "unnamed", str(next(count))
        if not isinstance(name, str) or "\0" in name:
            raise ValueError(f"name must be a string without a null character, not {name!r}")
        identity = scope.encode(), name.encode(), id_of(self.process_set)
        details = self.root, self.op, self.prescale, self.postscale
        call = _Call(self.kind, *identity, self.priority, *details)
        tensors = (_Tensor * len(inputs))(*map(_describe, inputs, outputs))
        count_of_tensors = ctypes.c_size_t(len(inputs))
        check_call(
            _bridge.hvd_mxnet_push(
                _LIB.MXEnginePushAsyncND, ctypes.byref(call), tensors, count_of_tensors
            )
        )


def shutdown() -> None:
    """Wait for all queued operations, and leave the job.

    It is safe to call this before `init`, or twice.
    """
    _finish_operations()
    life_cycle.shutdown()


def remove_process_set(process_set: ProcessSet) -> bool:
    """Wait for all queued operations, and unregister a process set. Every rank calls this.

    Returns:
        False if it is the global set, or was not registered.
    """
    _finish_operations()
    return process_sets.remove_process_set(process_set)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("input_array", ctypes.c_void_p),
        ("output_array", ctypes.c_void_p),
        ("input", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_int32),
    )


class _Call(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_int32),
        ("scope", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("process_set", ctypes.c_int32),
        ("priority", ctypes.c_int32),
        ("root", ctypes.c_int32),
        ("op", ctypes.c_int32),
        ("prescale", ctypes.c_double),
        ("postscale", ctypes.c_double),
    )


def _describe(source: Buffer, output: Buffer) -> _Tensor:
    array = source.array
    shape = (ctypes.c_int64 * array.ndim)(*array.shape)
    places = array.handle, output.array.handle, source.address, output.address
    return _Tensor(*places, shape, len(shape), code_of_type(array))


def _enter_session() -> None:
    global _session  # noqa: PLW0603
    session = os.getpid(), life_cycle.count_shutdowns()
    if session == _session:
        return
    # The bridge's thread does not exist in a forked child.
    if _session is not None and _session[0] != session[0]:
        raise PermanentHorovodInternalError("A forked child of a rank cannot communicate")
    _session = session
    _unnamed_counts.clear()
    # Register after the `shutdown` that `init` registered, so that this runs before it.
    atexit.unregister(_finish_at_exit)
    atexit.register(_finish_at_exit)


def _finish_operations() -> None:
    if _session is not None and _session[0] == os.getpid():
        while not _bridge.hvd_mxnet_await_idle(_WAIT_SLICE_MILLISECONDS):
            pass


def _finish_at_exit() -> None:
    """Finish the queued operations, which other ranks need even if this one never read them."""
    if not has_crashed():
        _finish_operations()
