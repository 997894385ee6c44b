"""Takes the members of a set through local actions together, so that all fail or none does."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from typing import Any, Callable, Iterator, TypeVar

_Result = TypeVar("_Result")


class Lockstep:
    """An exception from a signal handler ends an action at once, but never the exchange of results.

    A rank that left in the middle of that exchange would leave the others waiting, or with another
    outcome. So such an exception is held until all have heard of it. A second Ctrl-C is not held.
    """

    def __init__(self, gather: Callable[[Any], list[Any]]) -> None:
        """`gather` returns each member's argument."""
        self.was_interrupted = False  # On any member.
        self._gather = gather
        self._interruption: BaseException | None = None
        self._is_acting = False

    @contextlib.contextmanager
    def holding_signals(self) -> Iterator[None]:
        """Return the context for `run`."""
        originals = {}
        try:
            if threading.current_thread() is threading.main_thread():  # Only it runs handlers.
                for number in signal.valid_signals():
                    if callable(handler := signal.getsignal(number)):
                        wrapper = functools.partial(self._handle, handler)
                        originals[number] = handler, wrapper
                        signal.signal(number, wrapper)
            yield
        finally:
            for number, (handler, wrapper) in originals.items():
                if signal.getsignal(number) is wrapper:  # A handler may have installed another.
                    signal.signal(number, handler)
            if self._interruption is not None:
                raise self._interruption

    def run(self, action: Callable[[], _Result], describe: Callable[[int], str]) -> list[_Result]:
        """Return each member's result.

        Raises:
            OSError: On all members, if one has failed, with `describe(position)` as its first
                words. On a member that was interrupted, the context raises that exception instead.
        """
        result, error = None, None
        try:
            try:
                self._is_acting = True
                if self._interruption is None:
                    result = action()
            finally:
                self._is_acting = False
        except Exception as failure:
            error = failure
        except BaseException as interruption:
            self._interruption = interruption
        # The long wait is for the slowest member. A signal during it counts for this action too.
        results = self._gather(result)
        cause = self._interruption or error
        report = None if cause is None else f"{type(cause).__name__}: {cause}"
        reports = self._gather((report, self._interruption is not None))
        self.was_interrupted = any(was_interrupted for _, was_interrupted in reports)
        for position, (report, _) in enumerate(reports):
            if report is not None:
                raise OSError(f"{describe(position)} {report}") from error
        return results

    def _handle(self, handler: Callable[..., object], *arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as interruption:
            is_repeated = self._interruption is not None
            self._interruption = interruption
            if self._is_acting or (is_repeated and isinstance(interruption, KeyboardInterrupt)):
                self._is_acting = False
                raise
