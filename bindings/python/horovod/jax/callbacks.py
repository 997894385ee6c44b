"""Calls the host from compiled code, and waits for such calls.

A compiled function may still be running when its call has returned. Its callbacks are ordered, so
they run once each and in program order. Everything else that talks to other ranks must wait for
them, or the ranks' operations would pair up in different orders.
"""

from __future__ import annotations

import atexit
import contextlib
import sys
from typing import Any, Callable, Iterator

import jax
from jax.experimental import io_callback

from horovod import _native
from horovod.common.crashes import has_crashed
from horovod.common.process_sets import registration_hooks

# XLA passes on only the text of a callback's exception, so the latest one is kept here.
_failures: list[Exception] = []


def call_host(function: Callable[..., Any], results_like: Any, *arguments: Any) -> Any:
    """Add a call of `function` to the code that is being traced, and return its results."""

    def remember_failure(*values: Any) -> Any:
        try:
            return function(*values)
        except Exception as error:
            _failures[:] = [error]
            raise

    describe: Any = jax.ShapeDtypeStruct
    shapes = jax.tree_util.tree_map(lambda each: describe(each.shape, each.dtype), results_like)
    return io_callback(remember_failure, shapes, *arguments, ordered=True)


def await_callbacks() -> None:
    """Wait for the compiled functions that this thread has called. Raise the error of any."""
    error = _settle()
    if error is not None:
        if _failures and str(_failures[0]) in str(error):
            raise _failures[0] from None
        raise error


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """If a callback fails within this scope, raise its exception in place of what follows."""
    _failures.clear()
    try:
        yield
        await_callbacks()
    except Exception as error:
        _settle()
        if _failures and error is not _failures[0]:
            raise _failures[0] from error
        raise


def _settle() -> Exception | None:
    try:
        jax.effects_barrier()  # type: ignore[no-untyped-call]
    except Exception as error:
        # Each ordered callback waits for the previous one, and would inherit its error forever.
        sys.modules["jax._src.dispatch"].runtime_tokens.clear()
        return error
    return None


def _settle_at_exit() -> None:
    error = _settle()
    # An exit handler cannot change the exit status, but the launcher repeats a warning at the end.
    if error is not None and _failures and _native.is_initialized() and not has_crashed():
        _native.warn_once("jax", f"A compiled function has failed: {str(_failures[0])[:2000]}")


def _settle_before_shutdown(_: object = None) -> None:
    """A step may still be running when the script ends. Exit handlers run in reverse order."""
    atexit.unregister(_settle_at_exit)
    atexit.register(_settle_at_exit)


_settle_before_shutdown()
registration_hooks.append(_settle_before_shutdown)  # `init` registers the global set.
