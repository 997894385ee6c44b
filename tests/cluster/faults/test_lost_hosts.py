"""Hosts that vanish, links that are cut, and agents that fail."""

import pytest
from fault_injection.faults import (
    AGENT_FAULTS,
    BROKEN_LINK,
    FAULTS,
    HOST_FAULTS,
    check_blame,
    check_errors,
    check_verdict,
    cut_between_peers,
)
from fault_injection.job import SILENCE_LIMIT, Job, static_worker

LAUNCHER_IS_LOST = (
    rf"the host of horovodrun at 10\.77\.0\.1 has not answered for {SILENCE_LIMIT} s: "
    "it is down, or the link to it is cut"
)


def harm(fault, layout, workers, rank):
    with Job(layout) as job:
        job.launch(workers)
        job.await_notes("ready")
        FAULTS[fault].inject(job, job.worker(rank))
        check_blame(job, FAULTS[fault], job.worker(rank))


@pytest.mark.parametrize("program", ["loop", "in_collective"])
@pytest.mark.parametrize("fault", [*HOST_FAULTS, *AGENT_FAULTS])
def test_a_lost_host_is_blamed_and_cleans_itself(fault, program):
    harm(fault, "h1:1,h2:2,h3:1", static_worker(program), rank=1)


def test_a_link_that_goes_down_under_16_mb_allreduces_is_blamed_on_its_host():
    harm("link down", "h1:1,h2:1", static_worker("loop", count=2_000_000, pause=0), rank=1)


def test_a_host_that_vanishes_before_its_ranks_call_init_is_blamed():
    harm("host vanished", "h1:2,h2:1", static_worker("before_init", victim=2), rank=2)


@pytest.mark.parametrize("fault", AGENT_FAULTS)
def test_the_agent_of_the_launchers_own_host_is_blamed(fault):
    harm(fault, "h1:2,h2:1", static_worker("loop"), rank=0)


@pytest.mark.parametrize("layout", ["h1:1,h2:2", "h2:1,h3:1"])
def test_when_the_launchers_host_vanishes_the_ranks_name_it_and_end(layout):
    with Job(layout) as job:
        job.launch(static_worker("in_collective"))
        job.await_notes("ready")
        FAULTS["host vanished"].inject(job, job.worker(0)._replace(host="h1"))
        job.await_end()
        others = [rank for rank, host in enumerate(job.ranks) if host != "h1"]
        check_errors(job, others, LAUNCHER_IS_LOST)


def test_when_the_launchers_host_vanishes_ranks_that_are_busy_elsewhere_are_ended():
    with Job("h2:2") as job:
        job.launch(static_worker("idle"))
        job.await_notes("ready")
        FAULTS["host vanished"].inject(job, job.worker(0)._replace(host="h1"))
        job.await_end()
        assert job.notes("done") == []


@pytest.mark.parametrize("ways", [">", "<", "<>"])
@pytest.mark.parametrize("program", ["loop", "ring"])
def test_a_cut_between_two_hosts_that_both_reach_the_launcher_is_named(program, ways):
    with Job("h2:2,h3:1,h1:1") as job:
        job.launch(static_worker(program, count=100_000))
        job.await_notes("ready")
        cut_between_peers(job, ways)
        assert job.await_end() == 1
        check_verdict(job, BROKEN_LINK)
        check_errors(job, [0, 1, 2, 3], BROKEN_LINK)


@pytest.mark.parametrize("ways", [">", "<>"])
def test_a_cut_between_two_idle_hosts_is_named(ways):
    with Job("h2:1,h3:1") as job:
        job.launch(static_worker("idle"))
        job.await_notes("ready")
        cut_between_peers(job, ways)
        assert job.await_end() == 1
        check_verdict(job, BROKEN_LINK)
