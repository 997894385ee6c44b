"""The contenders between two hosts of the test cluster, over several kinds of link."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import sys
from typing import Iterator, NamedTuple, Sequence

import cases
from cases import MIB
from jobs import DEFAULT, NATIVE, OPEN_MPI, RANKS, Job
from lab import Cluster, Host
from lab.network import JUMBO_MTU, delayed_link, limit_flows, limit_rate

OPERATIONS = ("allreduce", "reducescatter", "allgather", "broadcast", "alltoall", "send")
RANKS_PER_HOST = (1, 2, 8)
# A job that fills little of a link takes longer than the timeout of `Host.check`.
LIMIT_SECONDS = 300


class Link(NamedTuple):
    title: str
    rate: str | None = None
    flow_rate: str | None = None
    round_trip: float = 0
    size: int = 0  # Of the large operations. Without one, a 4 B allreduce is timed.
    streams: int = 1  # Of plain TCP.
    # The operations, with their ranks per host, in which Open MPI takes part. It is slow in most.
    with_mpi: Sequence[tuple[str, int]] = ()
    only: tuple[str, int] | None = None  # Instead of every operation in every layout.


LINKS = {
    "capped": Link(
        "1.6 Gbit/s, 200 Mbit/s a flow",
        rate="1600mbit",
        flow_rate="200mbit",
        size=64 * MIB,
        streams=16,
        with_mpi=[("allreduce", 1)],
    ),
    "50ms": Link(
        "1 Gbit/s, 50 ms round trip",
        rate="1gbit",
        round_trip=0.05,
        size=64 * MIB,
        streams=16,
        with_mpi=[("allreduce", 1), ("allreduce", 2)],
    ),
    "40ms": Link(
        "40 ms round trip",
        round_trip=0.04,
        size=32 * MIB,
        with_mpi=[("allreduce", 1), ("allreduce", 2), ("broadcast", 2)],
    ),
    "gigabit": Link("1 Gbit/s", rate="1gbit", size=64 * MIB, only=("allreduce", 2)),
    "direct": Link("no delay"),
    "2ms": Link("2 ms round trip", round_trip=0.002),
}


class Selection(NamedTuple):
    links: Sequence[str]
    ranks_per_host: Sequence[int]
    operations: Sequence[str]
    large_samples: int
    has_mpi: bool


class Transfer(NamedTuple):
    """A large operation on two hosts."""

    operation: str
    ranks_per_host: int
    size: int

    @property
    def case(self) -> str:
        """In alltoall and send each rank's bytes are its own, so a host's ranks share the size."""
        is_shared = self.operation in ("alltoall", "send")
        return f"{self.operation}:{self.size // (self.ranks_per_host if is_shared else 1)}:1"

    @property
    def plain_case(self) -> str:
        """The case of plain TCP that moves the fewest bytes with which the operation can work."""
        if self.operation in ("broadcast", "send"):
            return f"send:{self.size}:1"
        return f"exchange:{self.size if self.operation == 'allreduce' else self.size // 2}:1"


def part_of(link: str, ranks_per_host: int) -> str:
    return f"{link}-2x{ranks_per_host}"


def small_case(link: str, ranks_per_host: int) -> str:
    return f"{part_of(link, ranks_per_host)} {cases.SMALL_ON_LINK}"


def build(link: Link, stack: contextlib.ExitStack) -> Host:
    """Return the first of two hosts, which last as long as `stack`."""
    first, second = stack.enter_context(Cluster(2, wired=not link.round_trip)).hosts
    if link.round_trip:
        stack.enter_context(delayed_link(first, second, link.round_trip / 2, JUMBO_MTU))
    for host in (first, second):
        if link.rate and link.flow_rate:
            limit_flows(host, link.rate, link.flow_rate)
        elif link.rate:
            limit_rate(host, link.rate)
    return first


def output_of(first: Host, *command: object, **variables: str) -> str:
    how = first.command(*command, variables=variables)
    output: str = subprocess.check_output(
        **how, stdin=subprocess.DEVNULL, text=True, timeout=LIMIT_SECONDS
    )
    return output


def placement(ranks_per_host: int) -> list[object]:
    return ["-np", 2 * ranks_per_host, "-H", f"h1:{ranks_per_host},h2:{ranks_per_host}"]


def run_on(first: Host, ranks_per_host: int, *command: object, **variables: str) -> str:
    folder = first.check("mktemp", "-d", "--tmpdir=.").strip()
    variables.update(GLOO_SOCKET_IFNAME="eth0", GLOO_FOLDER=folder, TCP_HOST="h1")
    return output_of(first, "horovodrun", *placement(ranks_per_host), *command, **variables)


def run_mpi(first: Host, ranks_per_host: int, *work: object) -> str:
    # It has one connection for each peer. With btl_tcp_links=16, version 5.0.11 hangs here.
    parameters = {
        "pml": "ob1",
        # By default HAN serves several ranks a host, and takes a minute for 64 MiB on a long link.
        "coll": "^han",
        "btl": "self,sm,tcp",
        "btl_tcp_if_include": "eth0",
        "mpi_yield_when_idle": int(ranks_per_host > 1),
    }
    options = [word for pair in parameters.items() for word in ("--mca", *pair)]
    # The hosts share their cores, so binding would put the first rank of each on the same one.
    launch = OPEN_MPI / "bin/mpirun", *placement(ranks_per_host), "--bind-to", "none", *options
    return output_of(first, *launch, NATIVE / "time_ompi", *work)


def small_jobs(name: str, first: Host, selection: Selection, samples: int) -> Iterator[Job]:
    work = max(1, samples // 2) if LINKS[name].round_trip else 3 * samples, cases.SMALL_ON_LINK
    for ranks in (each for each in selection.ranks_per_host if each <= 2):
        part = part_of(name, ranks)
        run = functools.partial(functools.partial, run_on, first, ranks)
        yield Job(part, "Roundel", DEFAULT, run(NATIVE / "time_roundel", *work))
        for algorithm in ("ring", "bcube"):
            timer = run(NATIVE / "time_gloo", *work, GLOO_ALGORITHM=algorithm)
            yield Job(part, "Gloo", algorithm, timer)
        if ranks == 1:
            yield Job(part, "TCP", DEFAULT, run(NATIVE / "time_tcp", *work, TCP_STREAMS="1"))
        if selection.has_mpi:
            timer = functools.partial(run_mpi, first, ranks, *work)
            yield Job(part, "Open MPI 5", DEFAULT, timer)


def large_jobs(name: str, first: Host, selection: Selection) -> Iterator[Job]:
    link, work = LINKS[name], ("--slow-link", selection.large_samples)
    job = functools.partial(Job, is_repeated=False)
    transfers = [
        Transfer(operation, ranks, link.size)
        for ranks in selection.ranks_per_host
        for operation in selection.operations
        if link.only in (None, (operation, ranks))
    ]
    if plain := dict.fromkeys(each.plain_case for each in transfers):
        command = NATIVE / "time_tcp", *work, *plain
        timer = functools.partial(run_on, first, 1, *command, TCP_STREAMS=str(link.streams))
        yield job(part_of(name, 1), "TCP", DEFAULT, timer)
    for ranks in dict.fromkeys(each.ranks_per_host for each in transfers):
        own = {each.operation: each.case for each in transfers if each.ranks_per_host == ranks}
        timer = functools.partial(
            run_on, first, ranks, NATIVE / "time_roundel", *work, *own.values()
        )
        yield job(part_of(name, ranks), "Roundel", DEFAULT, timer)
        of_mpi = [case for operation, case in own.items() if (operation, ranks) in link.with_mpi]
        if selection.has_mpi and of_mpi:
            timer = functools.partial(run_mpi, first, ranks, *work, *of_mpi)
            yield job(part_of(name, ranks), "Open MPI 5", DEFAULT, timer)


def jobs(selection: Selection, samples: int, stack: contextlib.ExitStack) -> Iterator[Job]:
    """The clusters last as long as `stack`."""
    for name in dict.fromkeys(selection.links):
        if LINKS[name].size:
            yield from large_jobs(name, build(LINKS[name], stack), selection)
        elif "allreduce" in selection.operations:
            yield from small_jobs(name, build(LINKS[name], stack), selection, samples)


def overlap(samples: int, stack: contextlib.ExitStack) -> Iterator[Job]:
    first = build(LINKS["gigabit"], stack)
    command = sys.executable, RANKS / "time_overlap.py", "h1", samples
    yield Job("overlap", "Roundel", DEFAULT, functools.partial(run_on, first, 1, *command))
