"""What an allreduce costs each rank of a wide host, in counts that do not depend on the cores."""

from __future__ import annotations

import itertools
import statistics
from typing import Iterator

from cases import MIB
from jobs import DEFAULT, NATIVE, Job, Results
from one_host import horovodrun, job
from report import Row

PART = "wide"
BYTES = 100 * MIB
RANKS = (2, 8, 32, 64)
HEADINGS = ("Memory", "Ranks", "Steps", "Bytes / size", "Wake-ups", "CPU time", "Target", "Met")


def jobs() -> Iterator[Job]:
    for ranks in RANKS:
        yield job((PART, "Roundel", DEFAULT), [*horovodrun(ranks), NATIVE / "count_steps", BYTES])


def judge(results: Results) -> Iterator[Row]:
    def of(count: str, ranks: int, way: str) -> float:
        return statistics.median(results.best(f"{PART} {ranks}:{way}", count) or [0])

    for way, ranks in itertools.product(("ordinary", "shared"), RANKS):
        if steps := of("steps", ranks, way):
            counts = f"{steps:.0f}", f"{of('bytes', ranks, way) / BYTES:.2f}"
            costs = (
                f"{of('wake-ups', ranks, way):.0f}",
                f"{of('microseconds', ranks, way) / 1000:.1f} ms",
            )
            cells = way, str(ranks), *counts, *costs, f"no more steps than {RANKS[0]} ranks"
            yield Row(cells, steps <= of("steps", RANKS[0], way))
