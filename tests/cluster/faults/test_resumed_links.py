"""The connections that carry tensors outlast a cut link, and every result stays right.

TCP alone would retransmit after 6.2 and 12.6 seconds, so too late for the limit here.
"""

import time

import pytest
from fault_injection.faults import FAULTS, cut_between_peers
from fault_injection.job import Job, static_worker
from lab.network import mend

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
