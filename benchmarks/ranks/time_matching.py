"""One of two ranks that time receives which come in the reverse order of their messages.

Usage: time_matching.py <samples> reversed:<messages>:1...
"""

from __future__ import annotations

import sys
import time

import torch
from python_ranks import report

import horovod.torch as hvd


def take_sample(count: int) -> float:
    """Rank 0 returns the time that it takes to receive messages which have all arrived."""
    values = torch.arange(count) if hvd.rank() == 1 else torch.full((count,), -1)
    messages = [(value, str(number)) for number, value in enumerate(values)]
    hvd.barrier()
    if hvd.rank() == 1:
        for value, name in messages:
            hvd.send(value, 0, name)
        hvd.send(torch.empty(0), 0, "end")
        return 0
    hvd.recv(torch.empty(0), 1, "end")
    start = time.perf_counter()
    for value, name in reversed(messages):
        hvd.recv(value, 1, name)
    seconds = time.perf_counter() - start
    if not torch.equal(values, torch.arange(count)):
        sys.exit("a receive got the wrong message")
    return seconds


def main() -> None:
    samples, *cases = sys.argv[1:]
    hvd.init()
    for case in cases:
        count = int(case.split(":")[1])
        report(hvd.rank(), case, [take_sample(count) for _ in range(1 + int(samples))][1:])


if __name__ == "__main__":
    main()
