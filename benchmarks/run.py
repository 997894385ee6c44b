"""Measures Roundel beside torch.distributed (Gloo), and exits 1 if a target is missed.

Both run in the same processes, by turns, and every result is checked. Run it on a quiet machine.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

from report import Row, describe_times, print_table
from workloads import WORKLOADS

HOROVODRUN = Path(sys.executable).parent / "horovodrun"
IDLE_TARGET = 0.005
HEADINGS = ("Case", "Ranks", "Roundel", "torch.distributed", "Speed-up", "Target", "Met")


def run_job(script: str, ranks: int, argument: float, **variables: str) -> Any:
    """Run a script of this folder on every rank, and return what it measured."""
    print(f"Running {script} on {ranks} ranks", file=sys.stderr)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        program = [sys.executable, str(Path(__file__).parent / script), str(result), str(argument)]
        command = [str(HOROVODRUN), "-np", str(ranks), *program]
        job = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=False)
        if job.returncode != 0:
            sys.exit(f"{script} failed with status {job.returncode}")
        return json.loads(result.read_text())


def compare_speed(samples: int) -> list[Row]:
    sizes = sorted({workload.ranks for workload in WORKLOADS})
    results = {ranks: run_job("time_allreduce.py", ranks, samples) for ranks in sizes}
    rows = []
    for workload in WORKLOADS:
        seconds = results[workload.ranks][workload.title]
        speed_up = statistics.median(seconds["torch"]) / statistics.median(seconds["roundel"])
        times = describe_times(seconds["roundel"]), describe_times(seconds["torch"])
        ratios = f"{speed_up:.1f}x", f"{workload.target:g}x"
        cells = (workload.title, str(workload.ranks), *times, *ratios)
        rows.append(Row(cells, speed_up >= workload.target))
    return rows


def measure_idleness(seconds: float) -> list[Row]:
    rows = []
    for backend, shm in (("shared memory", "1"), ("Gloo", "0")):
        share = run_job("time_idle.py", 2, seconds, HOROVOD_SHM=shm)
        cells = (f"Idle, {backend}", "2", f"{share:.3%} of a core", "", "", f"<{IDLE_TARGET:.1%}")
        rows.append(Row(cells, share < IDLE_TARGET))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=21, help="per case; default: %(default)s")
    parser.add_argument("--idle-seconds", type=float, default=10, help="default: %(default)s")
    args = parser.parse_args()
    if args.samples < 2:
        parser.error("--samples must be at least 2")
    if not 0 < args.idle_seconds < math.inf:
        parser.error("--idle-seconds must be a number above 0")
    if not HOROVODRUN.exists():
        parser.error(f"{HOROVODRUN} is missing; run this through scripts/benchmark")

    rows = compare_speed(args.samples) + measure_idleness(args.idle_seconds)
    print(
        f"\nRoundel {version('roundel')}, PyTorch {version('torch')}, "
        f"{len(os.sched_getaffinity(0))} cores. Time of one float32 sum over all ranks: "
        f"median (quartiles) of {args.samples} samples.\n"
    )
    print_table(HEADINGS, rows)
    return 0 if all(row.is_met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
