"""Runs a job with --resume-dir that is ended again and again, and restarted at other sizes."""

from __future__ import annotations

import signal
import time

from fault_injection.audit import audit
from fault_injection.job import Job, hosts_of_ranks, send_signal
from tests.chaos.plan import Injection, Plan


def run_preempted(job: Job, plan: Plan) -> None:
    options = ["--resume-dir", "resume", "--resume-interval", plan.resume_interval]
    options += ["--min-np", 1] if plan.is_elastic else []
    kills = []
    for injection in plan.injections:
        _launch(job, plan, options, injection.slot)
        time.sleep(injection.delay)
        _preempt(job, injection)
        job.await_end()
        if injection.what.startswith("SIGKILL"):
            kills.append(time.monotonic())
    _launch(job, plan, options, len(hosts_of_ranks(plan.layout)))
    job.tell_to_finish()
    assert job.await_end() == 0, "the last job failed"
    assert not any("damaged" in line or "Cannot write" in line for line in job.log())

    def may_be_lost(commit_time: float) -> bool:
        """A SIGKILL loses the commits of its own job that had not been written yet."""
        later_starts = [each for each in job.launch_times if each > commit_time]
        return any(commit_time < kill < min(later_starts, default=0) for kill in kills)

    audit(job, may_be_lost)


def _launch(job: Job, plan: Plan, options: list[object], size: int) -> None:
    """Start the job, and wait until it has committed."""
    commits = len(job.notes("committed"))
    job.launch(plan.workers, *options, *(["--max-np", size] if plan.is_elastic else []), size=size)
    job.await_while_running(lambda: len(job.notes("committed")) > commits, "a commit")


def _preempt(job: Job, injection: Injection) -> None:
    name, _, receivers = injection.what.partition(" to ")
    everybody = [each.pid for host in job.hosts for each in job.processes(host)]
    pids = [job.launcher_pid()] if receivers == "the launcher" else everybody
    send_signal(pids, signal.Signals[name])
