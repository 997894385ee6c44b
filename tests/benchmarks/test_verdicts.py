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
        ("Open MPI 5", "default", f"a result {case} 0.001 0.001\nresult {case} 0.03 0.03"),
        ("MPICH 5", "default", f"result {case} 0.02 0.02"),
        ("MPICH 5", "UCX", f"result {case} 0.012 0.012"),
    ]:
        results.add(jobs.Job("c", contender, setting, str), output)
    (row,) = load("targets").judge_races(results)
    assert (row.cells[0], row.cells[2], row.cells[5:]) == (
        "C, 64 MiB",
        "MPICH 5 (UCX)",
        ("1.2x", "2x"),
    )
    assert not row.is_met


@pytest.mark.parametrize(
    ("part", "case", "peer", "size"),
    [
        ("c", "allreduce:4:100", "oneCCL", 4),
        ("c", "allreduce-to:4194304:8", "MPICH 5", 2**22),
        ("python", "kibibytes:1000:2", "mpi4py", 1000 * 1024),
        ("training", "convnet:3", "DDP", 87360),
        ("training", "convnet:3:DDP", "Gloo", 87360),
        ("c", "allgather:4194304:8", "MPICH 5", None),
        ("keras", "convnet:3", "MultiWorkerMirroredStrategy", None),
    ],
)
def test_an_allreduce_shows_the_floor_of_its_own_bytes(load, part, case, peer, size):
    jobs, targets = load("jobs"), load("targets")
    results = jobs.Results()
    for contender in ("Roundel", peer):
        results.add(jobs.Job(part, contender, "default", str), f"result {case} 0.01")
    for each in (4, 87360, 1000 * 1024, 2**22):
        output = f"result {each} {2e-9 if each == size else 1}"
        results.add(jobs.Job("floor", "One core", "default", str), output)
    (row,) = targets.judge_races(results)
    assert row.cells[targets.RACE_HEADINGS.index("Floor")] == (
        "2.00 ns (2.00-2.00)" if size else ""
    )


@pytest.mark.parametrize(("added", "is_met"), [(0.007, True), (0.009, False)])
def test_a_step_of_the_mlp_is_held_against_the_step_alone(load, added, is_met):
    jobs, case = load("jobs"), load("cases").MLP
    results = jobs.Results()
    output = f"result {case}/alone 0.08\nresult {case} {added}"
    results.add(jobs.Job("training", "Roundel", "default", str), output)
    (row,) = load("targets").judge_bounds(results)
    assert row.is_met == is_met


def test_a_share_is_held_against_plain_tcp_with_the_bytes_that_must_cross_the_link(load):
    jobs, mib = load("jobs"), 2**20
    results = jobs.Results()
    for part, contender, output in [
        (
            "capped-2x1",
            "TCP",
            f"result exchange:{64 * mib}:1 0.4\nresult exchange:{32 * mib}:1 0.2",
        ),
        ("capped-2x1", "Roundel", f"result allreduce:{64 * mib}:1 0.42"),
        ("capped-2x1", "Open MPI 5", f"result allreduce:{64 * mib}:1 4"),
        # Each of 8 ranks sends half of its 8 MiB to the other host.
        ("capped-2x8", "Roundel", f"result alltoall:{8 * mib}:1 0.4"),
    ]:
        results.add(jobs.Job(part, contender, "default", str), output)
    rows = [
        (*row.cells[1:3], *row.cells[6:], row.is_met)
        for row in load("targets").judge_shares(results)
    ]
    assert rows == [
        ("allreduce, 64 MiB", "2 x 1", "95%", "10%", "90%", True),
        ("alltoall, 64 MiB", "2 x 8", "50%", "", "90%", False),
    ]


def test_the_timer_checks_and_reports_every_collective(load):
    jobs = load("jobs")
    kinds = ["allreduce", "allreduce-to", *load("cases").OTHER_COLLECTIVES, "send"]
    names = [f"{kind}:{2**20}:3" for kind in kinds]
    job = load("one_host").job(
        ("c", "Roundel", "default"),
        [jobs.HOROVODRUN, "-np", 4, jobs.NATIVE / "time_roundel", 2, *names],
    )
    results = jobs.Results()
    results.add(job, job.run())
    assert [len(results.best(f"c {name}", "Roundel")) for name in names] == [2] * len(names)
