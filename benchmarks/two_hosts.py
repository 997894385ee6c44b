"""The contenders between two hosts of the test cluster, over three kinds of link."""

from __future__ import annotations

import contextlib
import functools
import sys
from typing import Iterator

import cases
from jobs import DEFAULT, NATIVE, RANKS, Job
from lab import Cluster, Host
from lab.network import delayed_link, limit_rate

DELAY_SECONDS = 0.001


def run_on(first: Host, ranks_per_host: int, *command: object, **variables: str) -> str:
    slots = f"h1:{ranks_per_host},h2:{ranks_per_host}"
    folder = first.check("mktemp", "-d", "--tmpdir=.").strip()
    variables.update(GLOO_SOCKET_IFNAME="eth0", GLOO_FOLDER=folder)
    launch = "horovodrun", "-np", 2 * ranks_per_host, "-H", slots
    return first.check(*launch, *command, variables=variables)


def small_allreduce(part: str, first: Host, samples: int) -> Iterator[Job]:
    work = samples, cases.SMALL_ON_LINK
    run = functools.partial(functools.partial, run_on, first)
    yield Job(part, "Roundel", DEFAULT, run(1, NATIVE / "time_roundel", *work))
    yield Job(f"{part}-2x2", "Roundel", DEFAULT, run(2, NATIVE / "time_roundel", *work))
    for algorithm in ("ring", "bcube"):
        for name, ranks in ((part, 1), (f"{part}-2x2", 2)):
            timer = run(ranks, NATIVE / "time_gloo", *work, GLOO_ALGORITHM=algorithm)
            yield Job(name, "Gloo", algorithm, timer)
    yield Job(part, "TCP", DEFAULT, run(1, sys.executable, RANKS / "time_tcp.py", "h1", *work))


def links(samples: int, stack: contextlib.ExitStack) -> Iterator[Job]:
    """The clusters last as long as `stack`."""
    yield from small_allreduce("link", stack.enter_context(Cluster(2)).hosts[0], 3 * samples)

    first, second = stack.enter_context(Cluster(2, wired=False)).hosts
    stack.enter_context(delayed_link(first, second, DELAY_SECONDS))
    yield from small_allreduce("delayed", first, max(1, samples // 2))

    first, second = stack.enter_context(Cluster(2)).hosts
    for host in (first, second):
        limit_rate(host, "1gbit")
    run = functools.partial(functools.partial, run_on, first)
    work = samples, cases.LARGE_ON_LINK
    yield Job("gigabit", "Roundel", DEFAULT, run(2, NATIVE / "time_roundel", *work))
    yield Job("gigabit", "TCP", DEFAULT, run(1, sys.executable, RANKS / "time_tcp.py", "h1", *work))
    overlap = run(1, sys.executable, RANKS / "time_overlap.py", "h1", samples)
    yield Job("gigabit", "Roundel", DEFAULT, overlap)
