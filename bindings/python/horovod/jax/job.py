"""The calls that involve other ranks but cannot be compiled. They wait for the compiled ones."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence, TypeVar, cast

import jax

from horovod import _native
from horovod.common import life_cycle, objects, process_sets, waiting
from horovod.common.process_sets import ProcessSet, registration_hooks
from horovod.jax.callbacks import await_callbacks
from horovod.jax.primitive import is_compiling

_Function = TypeVar("_Function", bound=Callable[..., Any])

# This process's rank, size and so on, in each job that it has joined since the caches were cleared.
_layouts: set[object] = set()
registration_hooks.append(lambda _: _layouts.add(_native.layout()))
if _native.is_initialized():
    _layouts.add(_native.layout())


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Join the job, and wait until every rank has joined. The arguments are as for NumPy.

    If this process has had another rank or size before, JAX's caches are cleared, since a compiled
    function keeps the values of `rank()` and `size()` that it was traced with.
    """
    life_cycle.init(comm, process_sets)
    if len(_layouts) > 1:
        jax.clear_caches()  # type: ignore[no-untyped-call]
        _layouts.intersection_update([_native.layout()])


def shutdown() -> None:
    """Wait for the compiled functions that are still running, and leave the job."""
    try:
        await_callbacks()
    finally:
        life_cycle.shutdown()


def _outside_compiled_code(function: _Function) -> _Function:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if is_compiling():
            raise NotImplementedError(
                f"{function.__name__} cannot be compiled, and would run only once, as the function "
                "is traced; call it outside jit, scan and cond"
            )
        await_callbacks()
        return function(*arguments, **options)

    return cast(_Function, call)


add_process_set = _outside_compiled_code(process_sets.add_process_set)
"""Register a process set, and return it. All ranks of the job call this, in the same order."""
remove_process_set = _outside_compiled_code(process_sets.remove_process_set)
"""Unregister a process set. All ranks of the job call this, in the same order."""
allgather_object = _outside_compiled_code(objects.allgather_object)
"""Gather a picklable object from every rank, and return the copies as a list in rank order."""
broadcast_object = _outside_compiled_code(objects.broadcast_object)
"""Return the picklable object of `root_rank` on every rank."""
join = _outside_compiled_code(waiting.join)
"""Signal that this rank has run out of data, and return the last rank to do so."""
