"""Compares the results with the targets."""

from __future__ import annotations

import itertools
import statistics
from typing import Iterator, NamedTuple

import cases
import links
import monitoring
import one_bit
import resume
import sharding
import trainer
from cases import KIB, MIB, sized
from jobs import DEFAULT, Results
from report import Row, describe_times

from horovod.benchmark.units import describe_bytes

RACE_HEADINGS = ("Case", "Roundel", "Peer", "Its time", "Floor", "Speed-up", "Target", "Met")
SHARE_HEADINGS = (
    *("Link", "Operation", "Ranks", "Roundel", "Plain TCP", "Streams"),
    *("Share", "Open MPI 5's", "Target", "Met"),
)
BOUND_HEADINGS = ("Case", "Roundel", "Target", "Met")

MPI = ("Open MPI 5", "MPICH 5")
UCC = ("UCC",)
ONECCL = ("oneCCL",)
TORCH = ("torch.distributed",)
HOROVOD = ("Horovod",)
MPI4PY = ("mpi4py",)
OWN_C = ("Roundel from C",)
GLOO = ("Gloo",)
TCP = ("TCP",)
OPEN_MPI_5 = ("Open MPI 5",)
STRATEGY = ("MultiWorkerMirroredStrategy",)


class Race(NamedTuple):
    title: str
    case: str
    peers: tuple[str, ...]  # The fastest of them counts.
    least_speed_up: float | None = None
    setting: str | None = None  # Instead of the peer's best.
    own_case: str | None = None  # Instead of the peer's case.


def _c_races(size: int, target: float) -> list[Race]:
    title, case = f"C, {describe_bytes(size)}", f"c {sized(size)}"
    return [Race(title, case, MPI, target), Race(title, case, UCC), Race(title, case, ONECCL)]


def _python_races(title: str, case: str, *targets: tuple[tuple[str, ...], float]) -> list[Race]:
    case = f"python {case}"
    named = {peer for peers, _ in targets for peer in peers}
    others = [peers for peers in (HOROVOD, TORCH, MPI4PY) if peers[0] not in named]
    return [
        *(Race(f"Python, {title}", case, *target) for target in targets),
        *(Race(f"Python, {title}", case, peers) for peers in others),
    ]


RACES = [
    *_c_races(4, 1),
    Race("C, 64 KiB", f"c {sized(64 * KIB)}", MPI, 1),
    *_c_races(4 * MIB, 2),
    Race("C, 4 MiB to another buffer", f"c {sized(4 * MIB, 'allreduce-to')}", MPI, 1.3),
    *_c_races(64 * MIB, 2),
    *(
        Race(
            f"C, {size >> 20} MiB that we allocate", f"c {sized(size)}", MPI, 3, own_case=f"c {own}"
        )
        for size, own in cases.SHARED.items()
    ),
    *(
        Race(f"C, {kind} of 4 MiB", f"c {sized(4 * MIB, kind)}", MPI, 1)
        for kind in cases.OTHER_COLLECTIVES
    ),
    Race("Python, 4 B", f"python {sized(4)}", HOROVOD, 100, DEFAULT),
    *_python_races("4 B", sized(4), (HOROVOD, 100), (TORCH, 20)),
    *_python_races("4 B to a new tensor", sized(4, "allreduce-to"), (TORCH, 20)),
    *_python_races("4 MiB", sized(4 * MIB), (TORCH, 4)),
    *_python_races(
        "1,000 x 1 KiB, asynchronous", cases.kibibytes(1000), (HOROVOD, 6), (MPI4PY, 1.5)
    ),
    *_python_races("ResNet-50's gradients", cases.RESNET, (HOROVOD + TORCH, 6)),
    Race("Julia, 4 B", f"julia {sized(4)}", OWN_C),
    Race("Julia, 64 KiB", f"julia {sized(64 * KIB)}", OWN_C),
    Race("Julia, 4 MiB", f"julia {sized(4 * MIB)}", OWN_C, 1 / 1.1),  # At most 10% more time.
    Race("Added to a step of the MLP", f"training {cases.MLP}", ("DDP",), 7),
    Race("Added to a step of the convnet", f"training {cases.CONVNET}", ("DDP",), 6),
    Race("Added to a step of the MLP", f"training {cases.MLP}", ("Bare",)),
    Race("Added to a step of the convnet", f"training {cases.CONVNET}", ("Bare",)),
    Race("Added by DDP on hvd, MLP", f"training {cases.MLP}:DDP", GLOO, 2),
    Race("Added by DDP on hvd, convnet", f"training {cases.CONVNET}:DDP", GLOO, 2),
    Race("Added to a Keras step of the MLP", f"keras {cases.MLP}", STRATEGY, 2),
    Race("Added to a Keras step of the convnet", f"keras {cases.CONVNET}", STRATEGY, 2),
    Race(f"C, 4 B, {cases.CROWD} ranks", f"crowded {cases.CROWDED[0]}", MPI, 1 / 3),
    Race(f"C, 4 MiB, {cases.CROWD} ranks", f"crowded {cases.CROWDED[1]}", MPI, 1),
    *(
        Race(f"4 B, 2 x {ranks}, {links.LINKS[name].title}", links.small_case(name, ranks), *target)
        for name, ranks, *target in (
            ("direct", 1, GLOO, 1),
            ("direct", 1, OPEN_MPI_5, 1 / 1.5),
            ("direct", 1, TCP),
            ("direct", 2, GLOO, 0.5),
            ("direct", 2, OPEN_MPI_5),
            ("2ms", 1, GLOO, 0.5),
            ("2ms", 1, OPEN_MPI_5),
            ("2ms", 1, TCP),
            ("2ms", 2, GLOO, 0.5),
            ("2ms", 2, OPEN_MPI_5),
        )
    ),
]

# Our least share of plain TCP's speed, for every operation and layout.
LEAST_SHARES = {"gigabit": 0.92, "capped": 0.9, "50ms": 0.9, "40ms": 0.9}


def describe_floor(results: Results, case: str) -> str:
    """Return the time in which one core sums the case's bytes, in the parts that measure it."""
    part, name = case.split()
    if part not in ("c", "python", "training"):
        return ""
    size = cases.summed_bytes(name.partition(":DDP")[0])
    seconds = results.best(f"floor {size}", "One core")
    return describe_times(seconds) if seconds else ""


def judge_races(results: Results) -> Iterator[Row]:
    for title, case, peers, target, setting, own_case in RACES:
        entries = [
            (statistics.median(seconds), peer, name, seconds)
            for peer in peers
            for name, seconds in results.samples.get(case, {}).get(peer, {}).items()
            if setting in (None, name)
        ]
        own = results.best(own_case or case, "Roundel")
        if not (entries and own):
            continue
        time, peer, name, seconds = min(entries)
        # A small difference of two times may come out as none.
        speed_up = time / max(statistics.median(own), time / 1000)
        peer += "" if name == DEFAULT else f" ({name})"
        ratios = f"{speed_up:.3g}x", "" if target is None else f"{target:.3g}x"
        floor = describe_floor(results, case)
        cells = title, describe_times(own), peer, describe_times(seconds), floor, *ratios
        yield Row(cells, target is None or speed_up >= target)


def judge_shares(results: Results) -> Iterator[Row]:
    for name, target in LEAST_SHARES.items():
        link = links.LINKS[name]
        for operation, ranks in itertools.product(links.OPERATIONS, links.RANKS_PER_HOST):
            transfer = links.Transfer(operation, ranks, link.size)
            case = f"{links.part_of(name, ranks)} {transfer.case}"
            if not (own := results.best(case, "Roundel")):
                continue
            plain = results.best(f"{links.part_of(name, 1)} {transfer.plain_case}", *TCP)
            share, of_mpi = (
                statistics.median(plain) / statistics.median(seconds) if seconds else 0
                for seconds in (own, results.best(case, *OPEN_MPI_5))
            )
            cells = (
                *(link.title, f"{operation}, {describe_bytes(link.size)}", f"2 x {ranks}"),
                *(describe_times(own), describe_times(plain), str(link.streams)),
                *(f"{share:.0%}", f"{of_mpi:.0%}" if of_mpi else "", f"{target:.0%}"),
            )
            yield Row(cells, share >= target)


def judge_bounds(results: Results) -> Iterator[Row]:
    def median(case: str) -> float | None:
        samples = results.best(case, "Roundel")
        return statistics.median(samples) if samples else None

    pairs = [
        *((describe_bytes(size), sized(size), sized(10 * size)) for size in cases.GROWING_BYTES),
        *(
            (f"{count} tensors", cases.kibibytes(count), cases.kibibytes(10 * count))
            for count in cases.GROWING_TENSORS
        ),
        ("2,000 receives in reverse order", *cases.REVERSED_RECEIVES),
    ]
    for title, *both in pairs:
        small, large = (median(f"growth {case}") for case in both)
        if small and large:
            cells = f"Ten times {title}", f"{large / small:.1f} times the time", "at most 12"
            yield Row(cells, large / small <= 12)
    if added := results.best("growth memory", "Roundel"):
        title = f"Memory added, with tensors of {describe_bytes(10 * max(cases.GROWING_BYTES))}"
        yield Row((title, f"{max(added) / MIB:.1f} MiB", "under 32 MiB"), max(added) < 32 * MIB)
    if (extra := median(f"training {cases.MLP}")) is not None:
        ratio = 1 + extra / statistics.median(results.best(f"training {cases.MLP}", "alone"))
        cells = "Step of the MLP", f"{ratio:.3f} times the step alone", "at most 1.1"
        yield Row(cells, ratio <= 1.1)
    for case in ("busy", "offloaded"):
        if (hidden := median(f"overlap {case}")) is not None:
            yardstick = statistics.median(results.best(f"overlap {case}", "TCP"))
            text = f"{hidden:.0%} (plain TCP: {yardstick:.0%})"
            yield Row((f"Hidden by overlap, {case} backward", text, "at least 80%"), hidden >= 0.8)
    for case, backend in (("shm", "shared memory"), ("tcp", "TCP")):
        if (share := median(f"idle {case}")) is not None:
            yield Row((f"Idle, {backend}", f"{share:.2%} of a core", "under 0.5%"), share < 0.005)
    yield from monitoring.judge(results)
    yield from resume.judge(results)
    yield from trainer.judge(results)
    yield from sharding.judge(results)
    yield from one_bit.judge(results)
