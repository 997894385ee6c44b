"""A rank that measures the share of its training time that goes into the figures of `--status`.

They cannot be turned off, and cost less than two runs differ. So this adds up an upper bound:
- all CPU time of the rank's heartbeat thread, and of the launcher, which is being watched;
- the clock readings of each operation and the count of each step, at their price from Python.

Usage: time_monitoring.py <samples>
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
import timeit
from pathlib import Path
from typing import Any, Callable

import torch
from python_ranks import report
from torch import nn

import horovod.torch as hvd
from horovod import _native

SAMPLE_SECONDS = 2  # The period of --watch.
CLOCK_MONOTONIC_COARSE = 6
READINGS_PER_OPERATION = 4  # At both ends of its wait, and of its transfer.
STATUS = [str(Path(sys.executable).with_name("horovodrun")), "--status", "--json"]


def own_job() -> Any:
    jobs = json.loads(subprocess.run(STATUS, capture_output=True, check=False).stdout)["jobs"]
    return next(job for job in jobs if any(rank["pid"] == os.getpid() for rank in job["ranks"]))


def count_operations() -> int:
    time.sleep(1)  # Until a heartbeat has reported them.
    return int(own_job()["ranks"][hvd.rank()]["finished_operations"])


def cpu_seconds(threads: list[Path]) -> float:
    return sum(int((each / "schedstat").read_text().split()[0]) for each in threads) / 1e9


def price_of(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, number=10_000, repeat=5)) / 10_000


def measure(case: str, layers: int, samples: int, threads: list[Path]) -> None:
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(layers)))
    hvd.broadcast_parameters(model.state_dict(), 0)
    plain = torch.optim.SGD(model.parameters(), 1e-4)
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())
    batch = torch.randn(8, 32)

    def train(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        return time.perf_counter() - start

    train(10)
    steps = hvd.broadcast_object(max(1, round(50 * SAMPLE_SECONDS / train(50))))
    reading = price_of(lambda: time.clock_gettime_ns(CLOCK_MONOTONIC_COARSE))
    counting = price_of(lambda: _native.report_step(None))

    operations_before = count_operations()
    hvd.barrier()
    timings = []
    for _ in range(samples):
        before = cpu_seconds(threads)
        seconds = train(steps)
        timings.append((seconds, cpu_seconds(threads) - before))
    operations = (count_operations() - operations_before) / samples
    inline = operations * READINGS_PER_OPERATION * reading + steps * counting
    report(hvd.rank(), case, [(inline + background) / seconds for seconds, background in timings])


def main() -> None:
    hvd.init()
    torch.set_num_threads(1)
    launcher = own_job()["pid"]
    own = Path("/proc/self/task").iterdir()
    threads = [each for each in own if (each / "comm").read_text() == "hvd-session\n"]
    threads += Path(f"/proc/{launcher}/task").iterdir()
    watch = [*STATUS, "--watch", f"--pid={launcher}"] if hvd.rank() == 0 else ["true"]
    with subprocess.Popen(watch, stdout=subprocess.DEVNULL) as watcher:
        try:
            for case, layers in ("small", 2), ("deep", 100):
                measure(case, layers, int(sys.argv[1]), threads)
        finally:
            watcher.terminate()


if __name__ == "__main__":
    main()
