"""A rank of a job of fixed size. It notes "ready" where it is to be harmed, and notes its error.

Usage: python -m fault_injection.static_worker <a name in _PROGRAMS> <JSON of its keyword arguments>
"""

from __future__ import annotations

import ctypes
import itertools
import json
import os
import sys
import time
from typing import Callable

from fault_injection.exits import install_exit_signals
from fault_injection.journal import FINISH, note
from fault_injection.operations import (
    checked_broadcast,
    checked_sum,
    pass_on,
    pass_round_the_ring,
    total,
)
from horovod.common.exceptions import HorovodInternalError
from horovod.common.layout import rank, size
from horovod.common.life_cycle import init

_TAG = int(os.environ.get("HOROVOD_RANK") or os.environ["RANK"])


def _idle() -> None:
    while not os.path.exists(FINISH):
        time.sleep(0.05)


def loop(
    count: int = 1000,
    pause: float = 0.01,
    delay: float = 0,
    chatter: int = 0,
    sends: bool = False,
    notes_steps: bool = False,
) -> None:
    time.sleep(delay * _TAG)
    init()
    for step in itertools.count():
        checked_sum(step, count)
        if sends:
            pass_round_the_ring(step, count)
        if step == 0:
            note("ready")
        if notes_steps:
            note("stepped")
        if chatter:
            print("x" * chatter, flush=True)
        if total(os.path.exists(FINISH), "finish"):
            return
        time.sleep(pause)


def ring(count: int = 1000) -> None:
    init()
    for step in itertools.count():
        pass_round_the_ring(step, count)
        if step == 1:
            note("ready")
        time.sleep(0.01)


def idle() -> None:
    """No operation is pending until the job is told to finish."""
    init()
    checked_sum(0, 1000)
    note("ready")
    _idle()
    checked_sum(1, 1000)


def last_word() -> None:
    """Once told to finish, rank 1 sends to rank 0 and exits."""
    init()
    pass_round_the_ring(0, 10)
    note("ready")
    _idle()
    pass_on(1, 0)


def outlive_last_rank() -> None:
    """Once told to finish, the last rank exits, and the first two talk on without it."""
    init()
    pass_round_the_ring(0, 10)
    note("ready")
    _idle()
    for _ in range(40 if rank() < 2 else 0):
        pass_on(0, 1)
        time.sleep(0.1)


def broadcast_and_exit() -> None:
    init()
    checked_sum(0, 100_000)
    checked_broadcast(1, 100_000)


def before_init(victim: int) -> None:
    note("ready")
    if victim == _TAG:
        _idle()
    init()


def in_collective() -> None:
    """All wait in one allreduce, but for the last rank, which waits in another."""
    init()
    checked_sum(0, 1000)
    note("ready")
    checked_sum(1, 1000, "loss" if rank() == size() - 1 else "gradients")


def holding_a_slot(victim: int, count: int = 2**17) -> None:
    from fault_injection.held_slot import hold_a_slot

    init()
    checked_sum(0, count)
    if rank() == victim:
        hold_a_slot(count, "gradients")
    note("ready")
    if rank() == victim:
        _idle()
    while True:
        total(1, "gradients", count)


def slow(victim: int, how: str, seconds: int) -> None:
    if (_TAG, how) == (victim, "late start"):
        time.sleep(seconds)
    init()
    checked_sum(0, 100_000)
    if (_TAG, how) == (victim, "sleep"):
        time.sleep(seconds)
    if (_TAG, how) == (victim, "holding the GIL"):
        ctypes.PyDLL(None).sleep(seconds)
    checked_sum(1, 100_000)


_PROGRAMS: list[Callable[..., None]] = [
    loop,
    ring,
    idle,
    last_word,
    outlive_last_rank,
    broadcast_and_exit,
    before_init,
    in_collective,
    holding_a_slot,
    slow,
]


def main() -> None:
    (program,) = (each for each in _PROGRAMS if each.__name__ == sys.argv[1])
    install_exit_signals()
    note("started")
    try:
        program(**json.loads(sys.argv[2]))
    except HorovodInternalError as error:
        note("error", message=str(error))
        raise
    note("done")


if __name__ == "__main__":
    main()
