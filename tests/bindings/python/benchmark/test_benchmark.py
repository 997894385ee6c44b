"""python -m horovod.benchmark."""

import json
import sys

import pytest
from launcher_harness import run
from own_job import clean_environment, run_command, run_on_two_ranks

from horovod.benchmark.units import describe_bytes, describe_seconds, read_bytes

BENCHMARK = [sys.executable, "-m", "horovod.benchmark"]
KINDS = ["allreduce", "allgather", "broadcast", "alltoall", "reducescatter"]


def test_it_times_every_collective_at_every_size_on_an_odd_number_of_ranks(tmp_path):
    file = tmp_path / "results.json"
    options = ["--collectives", "all", "--min-bytes", "12K", "--max-bytes", "96 KiB"]
    job = run(
        "-np", "3", *BENCHMARK, *options, "--samples=2", f"--json={file}", env=clean_environment()
    )
    assert job.returncode == 0, job.stderr
    record = json.loads(file.read_text())
    assert (record["ranks"], record["hosts"]) == (3, 1)
    rows = [(each["collective"], each["bytes"], len(each["seconds"])) for each in record["results"]]
    assert rows == [(kind, size * 1024, 2) for kind in KINDS for size in (12, 48, 96)]
    assert job.stdout.count(b" KiB") == len(rows)


def test_it_runs_alone_and_loads_no_framework():
    source = "import runpy, sys; runpy.run_module('horovod.benchmark', run_name='__main__'); "
    source += "assert not {'torch', 'numpy'} & set(sys.modules)"
    job = run_command([sys.executable, "-c", source, "--max-bytes", "16", "--samples", "2"])
    assert job.returncode == 0, job.stderr
    assert "ranks: 1; hosts: 1" in job.stdout


def test_a_wrong_result_fails_it_and_keeps_an_earlier_file(tmp_path):
    file = tmp_path / "results.json"
    file.write_text("earlier")
    job = run_on_two_ranks(f"""
        from horovod.benchmark import __main__, trials
        trials.Sum = 4  # The maximum.
        sys.argv[1:] = ["--json", {str(file)!r}]
        __main__.main()
    """)
    assert job.returncode == 1
    assert b"allreduce of 4 B: ranks [0, 1] got a wrong result" in job.stderr
    assert file.read_text() == "earlier"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--max-bytes", "many"], "'many' is not a size"),
        (["--max-bytes", "17G"], "is not between 4 B and 16 GiB"),
        (["--min-bytes", "1G"], "--min-bytes is more than --max-bytes"),
        (["--samples", "1"], "at least 2"),
        (["--json", "/proc/none/results.json"], "cannot write /proc/none/results.json"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_timed(options, complaint):
    job = run_command([*BENCHMARK, *options])
    assert job.returncode != 0
    assert complaint in job.stderr
    assert job.stdout == ""


def test_units():
    assert [read_bytes(each) for each in ("4", "4B", "64k", "2 MB", "1GiB")] == [
        4,
        4,
        65536,
        2097152,
        1073741824,
    ]
    assert [describe_bytes(each) for each in (4, 1025, 3 * 2**20)] == ["4 B", "1025 B", "3 MiB"]
    assert [describe_seconds(each) for each in (1.234e-6, 9.996e-4, 12)] == [
        "1.23 us",
        "1 ms",
        "12.00 s",
    ]
