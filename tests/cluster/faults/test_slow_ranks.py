"""A slow or suspended rank is never taken for a dead one."""

import os
import time

import pytest
from fault_injection.faults import check_errors, check_verdict
from fault_injection.job import SILENCE_LIMIT, Job, static_worker
from fault_injection.suspensions import SUSPENSIONS, suspend

LONG = 2 * SILENCE_LIMIT
DEFAULT_LIMIT = ("--gloo-timeout-seconds", 30)


def check_success(job):
    assert job.await_end() == 0
    assert len(job.notes("done")) == len(job.ranks)


def wait_for_slow_rank(how, seconds, *options):
    victim = 3 if how == "late start" else 0
    with Job("h1:2,h2:2", patience=seconds + 60) as job:
        job.launch(static_worker("slow", victim=victim, how=how, seconds=seconds), *options)
        check_success(job)
        return job.log()


@pytest.mark.parametrize("how", ["sleep", "holding the GIL"])
@pytest.mark.parametrize(
    ("seconds", "options"),
    [
        (LONG, ("--stall-check-warning-time-seconds", 4)),
        pytest.param(90, DEFAULT_LIMIT, marks=pytest.mark.slow),
    ],
)
def test_a_slow_rank_gets_only_a_brief_notice(how, seconds, options):
    log = wait_for_slow_rank(how, seconds, *options)
    assert 0 < len(log) < 10
    assert log[0].startswith("horovodrun: WARNING: ")
    assert log[-1].startswith("Alive, but busy with something else: rank 0.")


@pytest.mark.parametrize(
    ("seconds", "options"), [(LONG, ()), pytest.param(45, DEFAULT_LIMIT, marks=pytest.mark.slow)]
)
def test_a_rank_that_starts_late_is_waited_for(seconds, options):
    assert wait_for_slow_rank("late start", seconds, *options) == []


@pytest.mark.parametrize("way", ["flag", "variable"])
def test_a_start_timeout_is_blamed_on_the_late_rank(way):
    with Job("h1:2,h2:2") as job:
        workers = static_worker("slow", victim=3, how="late start", seconds=45)
        flag = ["--start-timeout", 5] if way == "flag" else []
        variables = {} if flag else {"HOROVOD_START_TIMEOUT": "5"}
        job.start("h1", ["horovodrun", "-np", 4, "-H", job.layout, *flag, *workers], variables)
        assert job.await_end() == 1
        cause = "timed out after 5 s waiting for rank 3 to call init.*"
        check_verdict(job, cause)
        check_errors(job, [0, 1, 2], cause)


def test_output_that_nobody_reads_delays_no_heartbeat():
    reading, writing = os.pipe()
    with Job("h1:2,h2:2") as job, open(reading, "rb") as output:
        job.launch(static_worker("loop", chatter=100_000, pause=0), stdout=writing, stderr=writing)
        os.close(writing)
        job.await_notes("ready")
        time.sleep(LONG + 1)
        job.tell_to_finish()
        time.sleep(0.5)
        assert job.notes("done") == [], "the ranks were never blocked"
        assert b"horovodrun" not in output.read()
        check_success(job)


@pytest.mark.parametrize("layout", ["h1:3", "h1:1,h2:2,h3:1"])
@pytest.mark.parametrize("way", SUSPENSIONS)
def test_a_job_may_be_suspended_and_resumed(way, layout):
    with Job(layout) as job:
        job.launch(static_worker("loop", count=100_000, pause=0.05))
        job.await_notes("ready")
        suspend(job, way, LONG)
        time.sleep(1.5)  # A false verdict would come with the next heartbeats.
        job.tell_to_finish()
        check_success(job)
        assert job.log() == []
