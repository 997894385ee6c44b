"""Runs the plan of a static job, which only a fault or a long outage may end."""

from __future__ import annotations

import time

from fault_injection.faults import (
    BROKEN_LINK,
    FAULTS,
    NO_CONNECTION,
    check_errors,
    check_verdict,
    cut_between_peers,
    survivors_of,
)
from fault_injection.job import Job
from fault_injection.suspensions import SUSPENSIONS, suspend
from tests.chaos.delays import Delay
from tests.chaos.outages import interrupt, mend_when_due
from tests.chaos.plan import MARGIN, PEER_CUTS, Injection, Plan


def run_static(job: Job, plan: Plan) -> list[Delay]:
    job.launch(plan.workers, "--gloo-timeout-seconds", plan.silence_limit)
    mended_at = None
    for injection in plan.injections:
        if mended_at is not None:  # Two outages must not add up to one silence.
            time.sleep(MARGIN)
            assert (job.has_ended(), job.log()) == (False, []), "an outage was not survived"
        _await_moment(job, injection)
        if plan.is_survived(injection):
            mended_at = interrupt(job, injection)
            continue
        if injection.what in PEER_CUTS:
            return _cut(job, injection)
        if injection.what not in SUSPENSIONS:
            return _harm(job, injection)
        suspend(job, injection.what)
    job.tell_to_finish()
    assert (job.await_end(), job.log()) == (0, []), "a suspension or an outage ended the job"
    if mended_at is None or plan.injections[-1].moment != "training":
        return []
    return [Delay("outage", max(entry["time"] for entry in job.notes("done")) - mended_at)]


def _await_moment(job: Job, injection: Injection) -> None:
    if injection.moment == "start-up":
        job.await_while_running(
            lambda: any(w.tag == injection.slot for w in job.workers()), "its start"
        )
    else:
        job.await_while_running(lambda: _is_training(job), "training")
    time.sleep(injection.delay)


def _is_training(job: Job) -> bool:
    return len(job.notes("ready")) == len(job.ranks)


def _harm(job: Job, injection: Injection) -> list[Delay]:
    fault, victim, was_training = (
        FAULTS[injection.what],
        job.worker(injection.slot),
        _is_training(job),
    )
    names = {"rank": victim.tag, "host": victim.host}
    injected_at = fault.inject(job, victim)
    mend_when_due(job, injection, injected_at)
    status = job.await_end()
    check_verdict(job, fault.verdict.format(**names))
    assert status == fault.status, f"the status is {status}"
    survivors = survivors_of(job, fault, victim)
    if not was_training:  # A rank that has yet to call init is ended without an error.
        survivors = [rank for rank in survivors if rank in job.errors()]
    check_errors(job, survivors, fault.error.format(**names))
    return Delay.of(job, survivors, injected_at, fault.is_silent) if was_training else []


def _cut(job: Job, injection: Injection) -> list[Delay]:
    was_training, ranks = _is_training(job), list(range(len(job.ranks)))
    injected_at = cut_between_peers(job, PEER_CUTS[injection.what])
    mend_when_due(job, injection, injected_at)
    cause = BROKEN_LINK if was_training else f"({BROKEN_LINK}|{NO_CONNECTION})"
    assert job.await_end() == 1
    check_verdict(job, cause)
    check_errors(job, ranks, cause)
    return Delay.of(job, ranks, injected_at, is_silent=True) if was_training else []
