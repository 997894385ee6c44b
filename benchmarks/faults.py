"""Measures how soon survivors detect a fault and train again. Exits 1 if a target is missed.

Every sample must meet its target. Each job's blame is checked too. Run it on a quiet machine.
"""

from __future__ import annotations

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Callable

from fault_injection.faults import (
    BROKEN_LINK,
    FAULTS,
    OUT_OF_MEMORY,
    Fault,
    check_blame,
    check_verdict,
    cut_between_peers,
    survivors_of,
)
from fault_injection.job import SILENCE_LIMIT, Job, Worker, static_worker
from lab.network import mend
from report import Row, describe_times, print_table

RECOVERY_TARGET = 2
RESUMPTION_TARGET = 2
DEFAULT_LIMIT = 30
DEATH_TARGET = 1
SILENCE_TARGET = SILENCE_LIMIT + 1
THREE_HOSTS = "h2:2,h3:1,h1:1"
COLUMNS = ("Time", "Longest", "Target", "Met")
# The period of keep-alive probes, and two of heartbeats. The samples' faults are spread over it.
PERIOD = 1.0


def row_of(title: str, seconds: list[float], target: float) -> Row:
    print(f"Measured: {title}", file=sys.stderr)
    cells = (title, describe_times(seconds), f"{max(seconds):.2f} s", f"{target} s")
    return Row(cells, max(seconds) <= target)


def time_recoveries(layout: str, rank: int, samples: int) -> list[float]:
    """One job serves all samples: each kill waits until the last victim has been replaced."""
    with Job(layout, patience=180) as job:
        trainer = Path(__file__).resolve().with_name("train_elastic.py")
        job.launch([sys.executable, str(trainer)], "--min-np", 1)
        size, seconds, injected_at = len(job.ranks), [], 0.0
        for _ in range(samples):
            await_steps(job, size, injected_at, count=3 * size)
            ranks = {entry["rank"]: Worker.of(entry) for entry in job.notes("training")}
            injected_at = FAULTS["killed"].inject(job, ranks[rank])
            seconds.append(await_recovery(job, set(ranks.values()) - {ranks[rank]}, injected_at))
            injected_at += seconds[-1]
        job.tell_to_finish()
        if job.await_end() != 0:
            raise AssertionError("the job failed")
        return seconds


def await_steps(job: Job, size: int, after: float, count: int) -> None:
    def steps() -> int:
        return sum(each["size"] == size and each["time"] > after for each in job.notes("stepped"))

    job.await_while_running(lambda: steps() >= count, f"steps at size {size}")


def await_recovery(job: Job, survivors: set[Worker], injected_at: float) -> float:
    """Wait until each survivor has finished a step that it began after its reset."""

    def first(kind: str, worker: Worker, after: float) -> float:
        times = (each["time"] for each in job.notes(kind) if Worker.of(each) == worker)
        return next((each for each in times if each > after), float("inf"))

    def last_end() -> float:
        return max(
            first("stepped", each, first("training", each, injected_at)) for each in survivors
        )

    job.await_while_running(lambda: last_end() < float("inf"), "the recovery")
    return last_end() - injected_at


def start_looping(job: Job, phase: float, program: str = "loop") -> None:
    job.launch(static_worker(program))
    job.await_notes("ready")
    time.sleep(phase * PERIOD)


def last_error(job: Job, ranks: list[int]) -> float:
    return float(max(entry["time"] for entry in job.notes("error") if entry["tag"] in ranks))


def time_fault(fault: Fault, phase: float) -> float:
    with Job(THREE_HOSTS) as job:
        start_looping(job, phase)
        victim = job.worker(1)
        injected_at = fault.inject(job, victim)
        check_blame(job, fault, victim)
        return last_error(job, survivors_of(job, fault, victim)) - injected_at


def time_cut_between_peers(program: str, ways: str, phase: float) -> float:
    with Job(THREE_HOSTS) as job:
        start_looping(job, phase, program)
        injected_at = cut_between_peers(job, ways)
        job.await_end()
        check_verdict(job, BROKEN_LINK)
        return last_error(job, [0, 1, 2, 3]) - injected_at


def time_lost_launcher(program: str, phase: float) -> float:
    with Job("h2:2,h3:2") as job:
        start_looping(job, phase, program)
        injected_at = FAULTS["host vanished"].inject(job, job.worker(0)._replace(host="h1"))
        job.await_clean("h2")
        job.await_clean("h3")
        return time.monotonic() - injected_at


def time_resumption(fault: str, layout: str, round_trip: float, phase: float) -> float:
    """Cut a host off for nearly the default limit, and time each rank's next step after that."""
    with Job(layout, round_trip=round_trip) as job:
        worker = static_worker("loop", count=2**15, pause=0.1, sends=True, notes_steps=True)
        job.launch(worker, "--gloo-timeout-seconds", DEFAULT_LIMIT)
        job.await_notes("stepped", 3 * len(job.ranks))
        time.sleep(phase * PERIOD)
        cut_at = FAULTS[fault].inject(job, job.worker(len(job.ranks) - 1))
        time.sleep(cut_at + DEFAULT_LIMIT - 2 - phase * PERIOD - time.monotonic())
        mended_at = time.monotonic()
        for host in job.hosts.values():
            mend(host)
        time.sleep(2 * RESUMPTION_TARGET)
        job.tell_to_finish()
        if job.await_end() != 0:
            raise AssertionError("the job failed")
        later = [each for each in job.notes("stepped") if each["time"] > mended_at]
        firsts = {each["tag"]: float(each["time"]) for each in reversed(later)}
        return max(firsts.values()) - mended_at


def measure_resumptions(samples: int) -> list[Row]:
    """The samples of a case run side by side, since they mostly wait."""
    rows = []
    for fault, layout, round_trip in (
        ("cut both ways", "h1:2,h2:2", 0),
        ("cut outward", "h1:1,h2:1", 0),
        ("link down", "h1:1,h2:1", 0),
        ("cut both ways", "h1:1,h2:1", 0.05),
    ):
        take = partial(time_resumption, fault, layout, round_trip)
        with ThreadPoolExecutor(samples) as pool:
            seconds = list(pool.map(take, (index / samples for index in range(samples))))
        title = f"{fault}, {layout}, {round_trip * 1000:.0f} ms round trip"
        rows.append(row_of(title, seconds, RESUMPTION_TARGET))
    return rows


def measure_recoveries(samples: int) -> list[Row]:
    return [
        row_of(f"Rank {rank} of {layout}", time_recoveries(layout, rank, samples), RECOVERY_TARGET)
        for layout in ("h1:3", "h1:1,h2:1,h3:1")
        for rank in (0, 2)
    ]


def measure_errors(samples: int) -> list[Row]:
    cases: list[tuple[str, Callable[[float], float], float]] = [
        (name, partial(time_fault, fault), SILENCE_TARGET if fault.is_silent else DEATH_TARGET)
        for name, fault in {"out of memory": OUT_OF_MEMORY, **FAULTS}.items()
    ]
    silences = {
        "cut between peers, one way": partial(time_cut_between_peers, "loop", ">"),
        "cut between peers, both ways": partial(time_cut_between_peers, "loop", "<>"),
        "cut between peers, in send and recv": partial(time_cut_between_peers, "ring", "<>"),
        "launcher's host vanished, to the end of busy ranks": partial(time_lost_launcher, "loop"),
        "launcher's host vanished, to the end of idle ranks": partial(time_lost_launcher, "idle"),
    }
    cases += [(name, take, SILENCE_TARGET) for name, take in silences.items()]
    return [
        row_of(name, [take(index / samples) for index in range(samples)], target)
        for name, take, target in cases
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=5, help="per case; default: %(default)s")
    parser.add_argument("--only", choices=("recovery", "errors", "outages"), help="default: all")
    args = parser.parse_args()
    if args.samples < 2:
        parser.error("--samples must be at least 2")

    tables = {}
    if args.only in (None, "recovery"):
        tables["From SIGKILL to the survivors' next step"] = measure_recoveries(args.samples)
    if args.only in (None, "errors"):
        tables["From a fault to the last survivor's error"] = measure_errors(args.samples)
    if args.only in (None, "outages"):
        title = "From the end of a cut of 27 to 28 s to every rank's next step"
        tables[title] = measure_resumptions(args.samples)
    print(
        f"Median (quartiles) of {args.samples} samples. The silence limit is {SILENCE_LIMIT} s, "
        f"but {DEFAULT_LIMIT} s for the cuts that end. "
        "A step trains 4.2 million parameters with Adam, and commits them."
    )
    for title, rows in tables.items():
        print()
        print_table((title, *COLUMNS), rows)
    return 0 if all(row.is_met for rows in tables.values() for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
