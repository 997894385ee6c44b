"""Times collectives on CPU memory between the ranks of this job, and checks their results."""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any, Iterator

from horovod import __version__
from horovod.benchmark.trials import ELEMENT_BYTES, WrongResultError, measure, prepare
from horovod.benchmark.units import describe_bytes, describe_seconds, read_bytes
from horovod.common.layout import local_rank, rank, size
from horovod.common.life_cycle import init
from horovod.common.objects import allgather_object

_COLLECTIVES = ("allreduce", "allgather", "broadcast", "alltoall", "reducescatter")
_MOST_BYTES = 16 * 2**30
_ROW = "{:<14}{:>12}{:>10}{:>22}{:>12}{:>12}"


def _size(text: str) -> int:
    try:
        count = read_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not ELEMENT_BYTES <= count <= _MOST_BYTES:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 4 B and 16 GiB")
    return count


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m horovod.benchmark", description=__doc__)
    add = parser.add_argument
    add("--collectives", nargs="+", choices=(*_COLLECTIVES, "all"), default=["allreduce"])
    add("--min-bytes", type=_size, default=4, help="default: 4")
    add("--max-bytes", type=_size, default=2**26, help="sizes grow by fours; default: 64M")
    add("--samples", type=int, default=9, help="for each size; default: 9")
    add("--json", type=Path, metavar="FILE", help="where rank 0 writes every sample")
    args = parser.parse_args()
    if args.min_bytes > args.max_bytes:
        parser.error("--min-bytes is more than --max-bytes")
    if args.samples < 2:
        parser.error("--samples must be at least 2")
    return args


def _sizes(least: int, most: int) -> Iterator[int]:
    while least < most:
        yield least
        least *= 4
    yield most


def _say(text: str) -> None:
    if rank() == 0:
        print(text, flush=True)


def _time_all(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    _say(_ROW.format("Collective", "Size", "Median", "Quartiles", "GB/s", "Link GB/s"))
    for kind in _COLLECTIVES if "all" in args.collectives else dict.fromkeys(args.collectives):
        last = 0
        for wanted in _sizes(args.min_bytes, args.max_bytes):
            trial = prepare(kind, wanted)
            count = trial.length * ELEMENT_BYTES
            if count == last:
                continue
            last = count
            try:
                seconds = measure(trial, args.samples)
            except WrongResultError as error:
                sys.exit(f"{kind} of {describe_bytes(count)}: {error}")
            low, median, high = statistics.quantiles(seconds, n=4, method="inclusive")
            spread = f"{describe_seconds(low)} - {describe_seconds(high)}"
            rates = (f"{share * count / median / 1e9:.3f}" for share in (1, trial.traffic))
            _say(_ROW.format(kind, describe_bytes(count), describe_seconds(median), spread, *rates))
            yield {"collective": kind, "bytes": count, "seconds": seconds}


def _save(path: Path | None, text: str, mode: str) -> None:
    if path is None or rank() != 0:
        return
    try:
        with path.open(mode) as file:
            file.write(text)
    except OSError as error:
        sys.exit(f"cannot write {path}: {error.strerror}")


def main() -> None:
    """Run the benchmark. Every rank calls this."""
    args = _parse_arguments()
    init()
    _save(args.json, "", "a")  # Fail early if the file is not writable, without truncating it.
    hosts = allgather_object(local_rank()).count(0)
    _say(f"Roundel {__version__}; ranks: {size()}; hosts: {hosts}; float32")
    record = {"version": __version__, "ranks": size(), "hosts": hosts}
    _save(args.json, json.dumps({**record, "results": list(_time_all(args))}, indent=1), "w")


if __name__ == "__main__":
    main()
