"""Cuts that are mended after a while."""

from __future__ import annotations

import time
from concurrent.futures import ThreadPoolExecutor

from fault_injection.faults import FAULTS, cut_between_peers
from fault_injection.job import Job
from lab.network import mend
from tests.chaos.plan import PEER_CUTS, Injection


def interrupt(job: Job, injection: Injection) -> float:
    """Cut a link for a while, and return the time at which it was whole again."""
    if injection.what in PEER_CUTS:
        start = cut_between_peers(job, PEER_CUTS[injection.what])
    else:
        start = FAULTS[injection.what].inject(job, job.worker(injection.slot))
    return mend_when_due(job, injection, start)


def mend_when_due(job: Job, injection: Injection, start: float) -> float:
    """If this fault is an outage that began at `start`, wait for its end. Return the time."""
    if injection.seconds is not None:
        time.sleep(max(0, start + injection.seconds - time.monotonic()))
        # Side by side, so that the outage lasts no longer than planned.
        with ThreadPoolExecutor(len(job.hosts)) as pool:
            list(pool.map(mend, job.hosts.values()))
    return time.monotonic()
