"""Times one collective at one size, and checks its result. It needs no framework."""

from __future__ import annotations

import array
import time
from typing import Any, Callable, NamedTuple

from horovod import _native
from horovod.common.layout import rank, size
from horovod.common.objects import allgather_object
from horovod.common.reduce_ops import Sum
from horovod.common.waiting import barrier

ELEMENT_BYTES = 4
# A prime, so that a misplaced block changes the result.
_PERIOD = 13
_SECONDS_PER_SAMPLE = 0.01
_MOST_CALLS = 1000


class WrongResultError(Exception):
    """A collective has returned wrong values."""


class Trial(NamedTuple):
    """A collective, ready to run on this rank."""

    run: Callable[[], Any]
    is_right: Callable[[Any], bool]  # Takes what `run` returned.
    length: int  # The number of elements in the input or the output, whichever is larger.
    # The least that each rank must send, as a multiple of `length`. It makes job sizes comparable.
    traffic: float


def _values(factor: int, length: int, start: int = 0) -> array.array[float]:
    period = array.array(
        "f", [factor * ((start + index) % _PERIOD + 1) for index in range(_PERIOD)]
    )
    values = period * (length // _PERIOD + 1)
    del values[length:]
    return values


def _factor(member: int) -> int:
    return member % 7 + 1  # Small enough for exact sums in any job.


def _runner(kind: str, source: array.array[float], output: array.array[float], *more: Any) -> Any:
    addresses = source.buffer_info()[0], output.buffer_info()[0]
    buffer = (source, output), *addresses, (len(source),), _native.DTYPES["float32"]
    operation, arguments = getattr(_native, kind), ((buffer,), None, kind, None, 0, *more)
    return lambda: operation(*arguments)


def prepare(kind: str, bytes_: int) -> Trial:
    """Return a trial of about this size: ranks get equal shares of at least one element."""
    own, count = rank(), size()
    length = max(1, bytes_ // ELEMENT_BYTES)
    total, others = sum(map(_factor, range(count))), (count - 1) / count
    if kind in ("allreduce", "broadcast"):
        sums, output = kind == "allreduce", _values(0, length)
        run = _runner(kind, _values(_factor(own), length), output, *((Sum, 1, 1) if sums else (0,)))
        factor, traffic = (total, 2 * others) if sums else (_factor(0), min(1, count - 1))
        return Trial(run, lambda _: _equal(output, _values(factor, length)), length, traffic)

    share = max(1, length // count)
    length = share * count
    source = _values(_factor(own), share if kind == "allgather" else length)
    if kind == "reducescatter":
        output, expected = _values(0, share), _values(total, share, own * share)
        run = _runner(kind, source, output, Sum, 1, 1)
        return Trial(run, lambda _: _equal(output, expected), length, others)

    def is_right(results: Any) -> bool:
        start = own * share if kind == "alltoall" else 0
        parts = (_values(_factor(member), share, start).tobytes() for member in range(count))
        return _native.to_bytes(results[0]) == b"".join(parts)

    more = (count, None) if kind == "alltoall" else ()
    return Trial(_runner(kind, source, source, *more), is_right, length, others)


def _equal(one: array.array[float], other: array.array[float]) -> bool:
    return one.tobytes() == other.tobytes()


def measure(trial: Trial, samples: int) -> list[float]:
    """Return the seconds of one call on the slowest rank, for each sample."""

    def take_sample(calls: int) -> float:
        run = trial.run
        barrier()
        start = time.perf_counter()
        for _ in range(calls - 1):
            run()
        results = run()
        seconds: float = max(allgather_object(time.perf_counter() - start))
        wrong = [
            each for each, ok in enumerate(allgather_object(trial.is_right(results))) if not ok
        ]
        if wrong:
            raise WrongResultError(f"ranks {wrong} got a wrong result")
        return seconds / calls

    take_sample(1)  # A warm-up, in which the ranks may have to connect.
    calls = max(1, min(_MOST_CALLS, round(_SECONDS_PER_SAMPLE / take_sample(2))))
    return [take_sample(calls) for _ in range(samples)]
