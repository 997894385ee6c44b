"""1-bit Adam against Adam, between two hosts of the test cluster with a link of 100 Mbit/s."""

from __future__ import annotations

import contextlib
import functools
import statistics
import subprocess
import sys
from typing import Iterator

from jobs import DEFAULT, RANKS, Job, Results
from lab import Cluster, Host
from lab.network import limit_rate
from report import Row

PART = "one-bit"
SEEDS = range(3)
# On a busy machine, a job takes longer than the timeout of `Host.check`.
LIMIT_SECONDS = 600


def train(first: Host, seed: int) -> str:
    launch = "horovodrun", "-np", 2, "-H", "h1:1,h2:1"
    command = first.command(*launch, sys.executable, RANKS / "time_one_bit.py", "eth0", seed)
    output: str = subprocess.check_output(
        **command, stdin=subprocess.DEVNULL, text=True, timeout=LIMIT_SECONDS
    )
    return output


def jobs(stack: contextlib.ExitStack) -> Iterator[Job]:
    """The cluster lasts as long as `stack`."""
    hosts = stack.enter_context(Cluster(2)).hosts
    for host in hosts:
        limit_rate(host, "100mbit")
    for seed in SEEDS:
        yield Job(PART, "Roundel", DEFAULT, functools.partial(train, hosts[0], seed))


def judge(results: Results) -> Iterator[Row]:
    def both(case: str) -> list[list[float]]:
        return [results.best(f"{PART} {case}", name) for name in ("Roundel", "Adam")]

    if not all(both("bytes")):
        return
    own, adams = map(statistics.median, both("bytes"))
    text = f"{adams / own:.1f} times fewer ({own:,.0f}; Adam: {adams:,.0f})"
    yield Row(("1-bit Adam, bytes sent in a step", text, "at least 25"), adams / own >= 25)

    # Compare each run with Adam's run for the same seed.
    gains = [adams / own for own, adams in zip(*both("seconds"))]
    gain, (own, adams) = statistics.median(gains), map(statistics.median, both("seconds"))
    spread = f"{min(gains):.1f}-{max(gains):.1f}"
    text = f"{gain:.1f} times sooner ({spread}; {own:.2f} s; Adam: {adams:.2f} s)"
    yield Row(("1-bit Adam, to Adam's accuracy, 100 Mbit/s", text, "at least 3"), gain >= 3)

    own, adams = map(statistics.median, both("accuracy"))
    cells = "1-bit Adam, final accuracy", f"{own:.1%} (Adam: {adams:.1%})", "within 1 point"
    yield Row(cells, own >= adams - 0.01)
