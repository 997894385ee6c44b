"""Measures how long jobs take to start and end in the test cluster; exits 1 if a target is missed.

Each is timed by turns with its yardstick. Run it on a quiet machine.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Dict, List

from lab import CHECKOUT, Cluster, Host
from report import Row, describe_times, print_table

ONE_ALLREDUCE = CHECKOUT / "build/release/bin/one_allreduce"
RANKS_PER_HOST = 4
HEADINGS = ("Starting and ending", "Time", "Yardstick", "Its time", "Ratio", "Target", "Met")

Samples = List[Dict[str, float]]


def measure(host: Host, samples: int, *commands: str) -> list[Samples]:
    timer = Path(__file__).resolve().with_name("time_commands.py")
    words = json.dumps([command.split() for command in commands])
    measured: list[Samples] = json.loads(host.check(sys.executable, timer, samples, words))
    return measured


def seconds_of(samples: Samples) -> list[float]:
    return [sample["seconds"] for sample in samples]


def compare(host: Host, samples: int, ours: str, yardstick: str, target: float | None) -> Row:
    own, other = map(seconds_of, measure(host, samples, ours, yardstick))
    ratio = statistics.median(own) / statistics.median(other)
    cells = (
        ours,
        describe_times(own),
        yardstick,
        describe_times(other),
        f"{ratio:.2f}",
        f"{target or ''}",
    )
    return Row(cells, target is None or ratio <= target)


def measure_scale(hosts: int) -> str:
    ranks = hosts * RANKS_PER_HOST
    with Cluster(hosts) as cluster:
        slots = ",".join(f"{host.name}:{RANKS_PER_HOST}" for host in cluster.hosts)
        first = cluster.hosts[0]
        first.path("one_allreduce").symlink_to(ONE_ALLREDUCE)
        (samples,) = measure(first, 3, f"horovodrun -np {ranks} -H {slots} ./one_allreduce")
    mebibytes = max(sample["kibibytes"] for sample in samples) / 1024
    return (
        f"{ranks} C ranks on {hosts} hosts, from the launch through one allreduce to the end: "
        f"{describe_times(seconds_of(samples))}; the launcher's peak memory is {mebibytes:.1f} MiB"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=21, help="per case; default: %(default)s")
    args = parser.parse_args()
    if args.samples < 2:
        parser.error("--samples must be at least 2")

    with Cluster(2) as cluster:
        cases: list[tuple[str, str, float | None]] = [
            ("horovodrun -np 2 true", "mpirun.openmpi -np 2 true", 1.0),
            ("horovodrun -np 2 true", "mpirun.mpich -np 2 true", None),
            ("horovodrun -np 2 -H h1:1,h2:1 true", "ssh h2 true", 1.5),
        ]
        rows = [compare(cluster.hosts[0], args.samples, *case) for case in cases]
    print(f"Median (quartiles) of {args.samples} samples.\n")
    print_table(HEADINGS, rows)
    print()
    for hosts in (16, 64):
        print(measure_scale(hosts), flush=True)
    return 0 if all(row.is_met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
