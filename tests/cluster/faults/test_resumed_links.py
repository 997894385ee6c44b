"""The connections that carry tensors outlast a cut link, and every result stays right.

TCP alone would retransmit after 6.2 and 12.6 seconds, so too late for the limit here.
"""

import time

import pytest
from fault_injection.faults import BROKEN_LINK, FAULTS, check_verdict, cut_between_peers
from fault_injection.job import Job, static_worker
from lab.network import cut, mend

LIMIT = 9


def mend_after_most_of_the_limit(job, cut_at):
    time.sleep(cut_at + LIMIT - 2 - time.monotonic())
    for host in job.hosts.values():
        mend(host)


def check_success(job):
    time.sleep(3)  # The limit passes.
    job.tell_to_finish()
    assert (job.await_end(), job.log()) == (0, [])
    assert len(job.notes("done")) == len(job.ranks)


@pytest.mark.parametrize(
    ("layout", "ways"),
    [
        ("h2:2,h3:2", "<>"),
        ("h1:1,h2:1,h3:1", ">"),
        pytest.param("h2:1,h3:1", "<", marks=pytest.mark.slow),
    ],
)
def test_large_transfers_resume_after_a_cut_between_two_hosts(layout, ways):
    with Job(layout) as job:
        worker = static_worker("loop", count=2**19, pause=0.02, sends=True)
        job.launch(worker, "--gloo-timeout-seconds", LIMIT)
        job.await_notes("ready")
        time.sleep(0.5)
        mend_after_most_of_the_limit(job, cut_between_peers(job, ways))
        check_success(job)


def test_transfers_resume_on_a_long_link_that_was_unplugged():
    with Job("h1:1,h2:1", round_trip=0.05) as job:
        worker = static_worker("loop", count=2**16, pause=0, sends=True)
        job.launch(worker, "--gloo-timeout-seconds", LIMIT)
        job.await_notes("ready")
        mend_after_most_of_the_limit(job, FAULTS["link down"].inject(job, job.worker(1)))
        check_success(job)


def test_a_rank_that_sends_into_a_cut_and_exits_stays_until_its_message_has_arrived():
    with Job("h2:1,h3:1") as job:
        job.launch(static_worker("last_word"), "--gloo-timeout-seconds", LIMIT)
        job.await_notes("ready")
        cut_at = cut_between_peers(job, "<>")
        job.tell_to_finish()
        [sender] = job.await_notes("done", 1)
        time.sleep(3)
        assert job.pid_of(job.worker(sender["tag"])) is not None
        mend_after_most_of_the_limit(job, cut_at)
        assert job.await_end() == 0
        assert len(job.notes("done")) == 2


def test_a_rank_may_leave_while_the_launcher_is_cut_off():
    with Job("h3:2,h2:1") as job:
        job.launch(static_worker("outlive_last_rank"), "--gloo-timeout-seconds", LIMIT)
        job.await_notes("ready")
        cut(job.hosts["h2"], job.hosts["h1"])
        job.tell_to_finish()
        time.sleep(3.5)
        mend(job.hosts["h1"])
        assert (job.await_end(), job.log()) == (0, [])


def test_a_link_that_loses_only_large_packets_is_blamed_although_it_can_be_dialled():
    with Job("h2:1,h3:1") as job:
        job.launch(static_worker("loop", count=2**17))
        job.await_notes("ready")
        cut(job.hosts["h3"], job.hosts["h2"], only="meta length > 1400")
        cut(job.hosts["h2"], job.hosts["h3"], only="meta length > 1400")
        assert job.await_end() == 1
        check_verdict(job, BROKEN_LINK)


def test_a_lasting_cut_to_a_rank_that_has_left_is_blamed_on_the_link():
    with Job("h2:1,h3:1") as job:
        slow_queue = "tc qdisc replace dev eth0 root tbf rate 4mbit burst 16kb latency 900ms"
        job.hosts["h3"].administer(slow_queue)
        job.launch(static_worker("broadcast_and_exit"), "--gloo-timeout-seconds", 5)
        job.await_notes("done", 1)
        cut_between_peers(job, "<>")
        assert job.await_end() == 1
        assert "the link to it has carried nothing" in job.errors()[0]


@pytest.mark.parametrize("phase", [0, 0.2])
def test_a_job_may_finish_before_its_agent_has_noticed_the_end_of_an_outage(phase):
    with Job("h1:1,h2:1") as job:
        job.launch(static_worker("loop"), "--gloo-timeout-seconds", 6)
        job.await_notes("ready")
        time.sleep(phase)
        FAULTS["link down"].inject(job, job.worker(1))
        job.tell_to_finish()
        time.sleep(3.1)  # More than half the limit, so the agent's answer is overdue.
        mend(job.hosts["h2"])
        assert (job.await_end(), job.log()) == (0, [])
