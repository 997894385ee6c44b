"""An elastic job gets over the loss of workers and hosts, and loses no committed step."""

import random
import re
import signal
import time

import pytest
from fault_injection.audit import await_commit, finish_and_audit
from fault_injection.faults import (
    BROKEN_LINK,
    FAULTS,
    NO_CONNECTION,
    check_errors,
    cut_between_peers,
)
from fault_injection.job import Job, Worker, send_signal, worker_command
from lab.network import mend

WORKERS = worker_command("elastic_worker")


def check_messages(job, *patterns):
    launcher_messages = job.launcher_messages()
    assert len(launcher_messages) == len(patterns)
    assert all(map(re.fullmatch, patterns, launcher_messages))


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", ["agent killed", "agent stopped", "host vanished", "cut inward"])
def test_a_lost_host_is_blacklisted_also_if_it_had_rank_0(name, rank):
    fault = FAULTS[name]
    layout, rest = ("h2:2,h1:1,h3:1", "h1:1, h3:1") if rank == 0 else ("h1:2,h2:2", "h1:2")
    with Job(layout) as job:
        job.launch(WORKERS, "--min-np", 2)
        await_commit(job, 4)
        await_commit(job, 2, after=fault.inject(job, job.worker(rank)))
        finish_and_audit(job)
        check_messages(
            job,
            fault.verdict.format(host="h2") + "; h2 is blacklisted",
            f"the job goes on at size 2, on {rest}",
        )
        check_errors(job, [2, 3] if rank == 0 else [0, 1], fault.error.format(host="h2"))
        assert len(job.workers()) == 4


@pytest.mark.parametrize("name", ["agent killed", "link down"])
def test_a_host_comes_back_after_its_cooldown(name):
    with Job("h1:1,h2:2") as job:
        job.launch(WORKERS, "--min-np", 1, "--blacklist-cooldown-range", 3, 3)
        await_commit(job, 3)
        injected_at = FAULTS[name].inject(job, job.worker(1))
        await_commit(job, 1, after=injected_at)
        mend(job.hosts["h2"])
        await_commit(job, 3, after=injected_at)
        finish_and_audit(job)
        check_messages(
            job,
            FAULTS[name].verdict.format(host="h2") + "; h2 is blacklisted for 3 s",
            "the job goes on at size 1, on h1:1",
            "the job goes on at size 3, on h1:1, h2:2",
        )
        assert [each["time"] > injected_at + 3 for each in job.notes("started")[3:]] == [True, True]


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", ["stopped", "killed"])
def test_a_frozen_or_dead_worker_is_replaced_on_its_host(name, rank):
    with Job("h2:1,h1:1,h3:1") as job:
        job.launch(WORKERS, "--min-np", 1)
        await_commit(job, 3)
        victim = job.worker(rank)
        await_commit(job, 3, after=FAULTS[name].inject(job, victim))
        assert job.pid_of(victim) is None
        finish_and_audit(job)
        cause = FAULTS[name].verdict.format(rank=rank, host=victim.host)
        assert re.fullmatch(f"{cause}; starting another in its place", job.launcher_messages()[0])
        check_errors(job, [other for other in range(3) if other != rank], cause)
        assert [worker.host for worker in job.workers()[3:]] == [victim.host]


def test_of_two_hosts_that_cannot_reach_each_other_one_is_blacklisted():
    with Job("h2:1,h3:1,h1:1") as job:
        job.launch(WORKERS, "--min-np", 1)
        await_commit(job, 3)
        await_commit(job, 2, after=cut_between_peers(job, "<>"))
        finish_and_audit(job)
        check_messages(
            job, f"{BROKEN_LINK}; h3 is blacklisted", "the job goes on at size 2, on h2:1, h1:1"
        )


def test_hosts_that_never_connect_cost_no_bystander_its_place():
    with Job("h2:1,h3:1,h1:1") as job:
        cut_between_peers(job, "<>")
        job.launch(WORKERS, "--min-np", 1)
        await_commit(job, 2)
        finish_and_audit(job)
        assert re.fullmatch(f"{NO_CONNECTION}; h3 is blacklisted", job.launcher_messages()[-2])
        assert job.launcher_messages()[-1] == "the job goes on at size 2, on h2:1, h1:1"


def test_the_job_fails_when_the_last_holder_of_its_state_is_lost():
    with Job("h2:2") as job:
        job.launch(WORKERS, "--min-np", 1)
        await_commit(job, 2)
        FAULTS["host vanished"].inject(job, job.worker(0))
        assert job.await_end() == 1
        cause, conclusion = job.launcher_messages()[-2:]
        assert re.fullmatch(FAULTS["host vanished"].verdict.format(host="h2"), cause)
        assert conclusion.endswith("no worker that holds the job's state is left")


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 22))]
)
def test_h1_resumes_whenever_the_workers_and_the_agent_of_h2_are_killed(seed):
    draw = random.Random(seed)
    with Job("h1:2,h2:2") as job:
        job.launch(worker_command("elastic_worker", reset_pause=0.1), "--min-np", 2)
        await_commit(job, 4)
        if seed % 2:  # During a reset.
            FAULTS["killed"].inject(job, job.worker(3))
            job.await_notes("reset", 1)
        time.sleep(draw.uniform(0, 0.4))
        injected_at = time.monotonic()
        victims = [each.pid for each in job.processes("h2") if each.name != "hvd-keeper"]
        send_signal(draw.sample(victims, len(victims)), signal.SIGKILL)
        job.await_while_running(
            lambda: "h2 is blacklisted" in "".join(job.launcher_messages()), "the ban"
        )
        await_commit(job, 2, after=injected_at)
        finish_and_audit(job)
        assert {Worker.of(each) for each in job.notes("done")} == {job.worker(0), job.worker(1)}
        # The launcher may hear of the workers first, and go on before it hears of the agent.
        resets = [
            message for message in job.launcher_messages() if message.startswith("the job goes on")
        ]
        assert resets[-1] == "the job goes on at size 2, on h1:2"
        assert not any(re.search(r"on h1\b(?!:)", message) for message in job.launcher_messages())
