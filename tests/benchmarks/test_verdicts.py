"""scripts/benchmark gathers samples, and holds them against the right peer and target."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


def test_a_target_is_held_against_the_best_setting_of_the_faster_peer(load):
    jobs, case = load("jobs"), load("cases").sized(2**26)
    results = jobs.Results()
    for contender, setting, output in [
        ("Roundel", "default", f"[0]<stdout>:result {case} 0.01 0.01 0.5"),
        ("Open MPI", "default", f"a result {case} 0.001 0.001\nresult {case} 0.03 0.03"),
        ("MPICH", "default", f"result {case} 0.02 0.02"),
        ("MPICH", "UCX", f"result {case} 0.012 0.012"),
    ]:
        results.add(jobs.Job("c", contender, setting, str), output)
    (row,) = load("targets").judge_races(results)
    assert (row.cells[0], row.cells[2], row.cells[4:]) == (
        "C, 64 MiB",
        "MPICH (UCX)",
        ("1.2x", "1.3x"),
    )
    assert not row.is_met


def test_the_timer_checks_and_reports_every_collective(load):
    jobs = load("jobs")
    kinds = ["allreduce", "allreduce-to", *load("cases").OTHER_COLLECTIVES]
    names = [f"{kind}:{2**20}:3" for kind in kinds]
    job = load("one_host").job(
        ("c", "Roundel", "default"),
        [jobs.HOROVODRUN, "-np", 4, jobs.NATIVE / "time_roundel", 2, *names],
    )
    results = jobs.Results()
    results.add(job, job.run())
    assert [len(results.best(f"c {name}", "Roundel")) for name in names] == [2] * len(names)
