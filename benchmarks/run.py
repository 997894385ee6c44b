"""Measures Roundel beside its peers, and exits 1 if a target is missed.

The contenders take turns, and every result is checked. Run it on a quiet machine.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import distributions, packages_distributions, version
from pathlib import Path
from typing import Callable, Iterable

import links
import monitoring
import one_bit
import one_host
import plot
import resume
import sharding
import targets
import trainer
import wide
from jobs import JULIA, MPICH, ONECCL, OPEN_MPI, Job, Results
from report import print_table
from tqdm import tqdm

PARTS = (
    "c",
    "python",
    "julia",
    "training",
    "trainer",
    "keras",
    "growth",
    "crowded",
    "wide",
    "idle",
    "monitoring",
    "resume",
    "links",
    "overlap",
    "sharding",
    "one-bit",
)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_link_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the part 'links'", "By default, it measures everything.")
    for option, kind, choices in (
        ("--links", str, list(links.LINKS)),
        ("--ranks-per-host", int, links.RANKS_PER_HOST),
        ("--operations", str, links.OPERATIONS),
    ):
        group.add_argument(option, nargs="+", type=kind, choices=choices, default=choices)
    large = "samples of each large operation, all in one turn; default: 3"
    group.add_argument("--large-samples", type=positive, default=3, metavar="N", help=large)
    group.add_argument("--no-mpi", action="store_true", help="leave Open MPI out")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument("--rounds", type=positive, default=3, help="turns of each; default: 3")
    parser.add_argument("--samples", type=positive, default=5, help="in each turn; default: 5")
    output = Path("build/benchmark")
    parser.add_argument("--output", type=Path, default=output, help=f"default: {output}")
    parser.add_argument("--horovod", type=Path, help="a conda environment with Horovod and MPICH")
    add_link_options(parser)
    args = parser.parse_args()
    if args.rounds * args.samples < 2:
        parser.error("a spread takes at least 2 samples in all")
    if "python" in args.parts and not (args.horovod and (args.horovod / "bin/mpirun").exists()):
        parser.error("the part 'python' needs --horovod; scripts/benchmark provides it")
    if "links" in args.parts and not args.no_mpi and not (OPEN_MPI / "bin/mpirun").exists():
        parser.error("the part 'links' needs --no-mpi, or the Open MPI 5 of scripts/benchmark")
    has_mpis = all((folder / "bin/mpirun").exists() for folder in (OPEN_MPI, MPICH))
    for part in ("c", "python", "crowded"):
        if part in args.parts and not has_mpis:
            parser.error(f"the part '{part}' needs the Open MPI 5 and MPICH 5 of scripts/benchmark")
    return args


def measure(args: argparse.Namespace) -> Results:
    results = Results()
    selection = links.Selection(
        args.links, args.ranks_per_host, args.operations, args.large_samples, not args.no_mpi
    )
    with contextlib.ExitStack() as stack:
        parts: dict[str, Callable[[int], Iterable[Job]]] = {
            "c": one_host.from_c,
            "python": lambda samples: one_host.from_python(samples, args.horovod),
            "julia": one_host.from_julia,
            "training": one_host.with_pytorch,
            "trainer": trainer.jobs,
            "keras": lambda samples: one_host.training(samples, "keras"),
            "growth": one_host.growth,
            "crowded": one_host.crowded,
            "wide": lambda samples: wide.jobs(),
            "idle": one_host.idle,
            "monitoring": monitoring.jobs,
            "resume": resume.jobs,
            "links": lambda samples: links.jobs(selection, samples, stack),
            "overlap": lambda samples: links.overlap(samples, stack),
            "sharding": sharding.jobs,
            "one-bit": lambda samples: one_bit.jobs(stack),
        }
        jobs = [job for part in dict.fromkeys(args.parts) for job in parts[part](args.samples)]
        turns = [
            job
            for turn in range(args.rounds)
            for job in jobs[:: -1 if turn % 2 else 1]
            if job.is_repeated or turn == 0
        ]
        with tqdm(turns, unit="job", leave=False) as progress:
            for job in progress:
                progress.set_description(f"{job.part}: {job.contender}, {job.setting}")
                results.add(job, job.run())
    return results


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def list_versions(horovod: Path | None) -> dict[str, str]:
    versions = {name: version(name) for name in ("roundel", "torch", "transformers", "mpi4py")}
    versions.update(
        keras=version("keras"), tensorflow=version(packages_distributions()["tensorflow"][0])
    )
    versions["python"] = platform.python_version()
    with contextlib.suppress(OSError):
        query = ["dpkg-query", "--show", "libgloo-dev"]
        listing = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        versions.update(re.findall(r"([^\s:]+)\S*\t(\S+)", listing))
    with contextlib.suppress(OSError):
        versions["julia"] = subprocess.check_output([JULIA, "--version"], text=True).split()[-1]
    for folder, name in (
        (OPEN_MPI, "openmpi"),
        (OPEN_MPI, "ucc"),
        (OPEN_MPI, "ucx"),
        (MPICH, "mpich"),
    ):
        for record in folder.glob(f"conda-meta/{name}-[0-9]*.json"):
            versions[name] = record.stem.split("-")[1]
    for wheel in distributions(path=[str(path) for path in ONECCL.glob("lib/*/site-packages")]):
        if wheel.metadata["Name"] in ("oneccl", "impi-rt"):
            versions[wheel.metadata["Name"]] = wheel.version
    for record in horovod.glob("conda-meta/horovod-*.json") if horovod else ():
        versions["horovod"] = record.stem.partition("-")[2]
    return versions


def hand_to_caller(*paths: Path) -> None:
    """Give the files to the user who ran sudo, since the test cluster runs as root."""
    for path in paths if "SUDO_UID" in os.environ else ():
        os.chown(path, int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"]))


def main() -> int:
    args = parse_arguments()
    try:
        if not args.output.is_dir():
            args.output.mkdir(parents=True)
            hand_to_caller(args.output)
    except OSError as error:
        sys.exit(f"cannot write to {args.output}: {error.strerror}")
    results = measure(args)
    machine, versions = describe_machine(), list_versions(args.horovod)
    print(f"{machine}; {', '.join(map(' '.join, versions.items()))}")
    print("A float32 sum on 2 ranks, unless it says otherwise: median (quartiles).\n")
    verdicts = []
    for headings, rows in (
        (targets.RACE_HEADINGS, list(targets.judge_races(results))),
        (targets.SHARE_HEADINGS, list(targets.judge_shares(results))),
        (wide.HEADINGS, list(wide.judge(results))),
        (targets.BOUND_HEADINGS, list(targets.judge_bounds(results))),
    ):
        if rows:
            print_table(headings, rows)
            print()
        verdicts += [dict(zip(headings, (*row.cells, row.is_met))) for row in rows]

    record = {"machine": machine, "versions": versions, "verdicts": verdicts}
    files = [args.output / "results.json"]
    files[0].write_text(json.dumps({**record, "samples": results.samples}, indent=1))
    if "c" in args.parts:
        files.append(args.output / "allreduce.png")
        plot.draw(results, machine, files[1])
    hand_to_caller(*files)
    print("Wrote", " and ".join(map(str, files)))
    return 0 if all(verdict["Met"] for verdict in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
