"""However and whenever a rank ends, the launcher and every survivor name it."""

import time
from pathlib import Path

import pytest
from fault_injection.exits import LAST_WORDS
from fault_injection.faults import DEATHS, OUT_OF_MEMORY, STOPPED, check_blame
from fault_injection.job import Job, static_worker

VICTIM = 2
# The layout, the workers, and what the launcher says of the others.
MOMENTS = {
    "at start-up": ("h1:2,h2:2", static_worker("before_init", victim=VICTIM), "were in init"),
    "inside a collective": (
        "h1:2,h2:2",
        static_worker("in_collective"),
        "were in ALLREDUCE 'allreduce.gradients'; rank 3 was in ALLREDUCE 'allreduce.loss'",
    ),
    "holding a slot": (
        "h1:4",
        static_worker("holding_a_slot", victim=VICTIM),
        "were in ALLREDUCE 'allreduce.gradients'",
    ),
}
every_moment = pytest.mark.parametrize("moment", MOMENTS)


def has_reached_the_launcher(job, rank):
    threads = Path(f"/proc/{job.pid_of(job.worker(rank))}/task").glob("*/comm")
    return any(thread.read_text() == "hvd-session\n" for thread in threads)


def harm(fault, moment):
    layout, workers, operations = MOMENTS[moment]
    with Job(layout) as job:
        job.launch(workers)
        job.await_notes("ready")
        job.await_that(lambda: all(has_reached_the_launcher(job, r) for r in (0, 1, 3)), "init")
        time.sleep(0.2)
        fault.inject(job, job.worker(VICTIM))
        check_blame(job, fault, job.worker(VICTIM))
        assert job.launcher_messages()[-2].startswith("meanwhile, ranks 0")
        assert job.launcher_messages()[-2].endswith(operations)
        return job.log()


def check_last_words(log):
    assert log[-4:-2] == ["horovodrun: the last error output of rank 2:", f"    {LAST_WORDS}"]


@every_moment
@pytest.mark.parametrize("death", DEATHS)
def test_a_dead_rank_is_blamed(death, moment):
    log = harm(DEATHS[death], moment)
    if death != "killed":
        check_last_words(log)


@every_moment
def test_a_stopped_rank_is_blamed(moment):
    harm(STOPPED, moment)


@every_moment
def test_a_rank_that_runs_out_of_memory_is_blamed(moment):
    check_last_words(harm(OUT_OF_MEMORY, moment))


test_a_rank_that_runs_out_of_memory_is_blamed.runs_alone = True


def test_a_departure_that_spreads_round_a_ring_is_traced_to_its_start():
    with Job("h1:5") as job:
        job.launch(static_worker("ring"))
        job.await_notes("ready")
        DEATHS["exit 7"].inject(job, job.worker(1))
        check_blame(job, DEATHS["exit 7"], job.worker(1))
