"""Checks an elastic job's training against its journal."""

from __future__ import annotations

from collections import defaultdict
from typing import Callable

from fault_injection.job import Entry, Job
from fault_injection.training import SAMPLES


def finish_and_audit(job: Job) -> None:
    job.tell_to_finish()
    status = job.await_end()
    assert status == 0, f"the status is {status}"
    audit(job)


def audit(job: Job, may_be_lost: Callable[[float], bool] = lambda _time: False) -> None:
    """`may_be_lost` excuses a commit, given its time."""
    results = [(each["tokens"], each["epochs"], each["weight"]) for each in job.notes("done")]
    assert results, "no worker finished"
    assert all(result == results[0] for result in results), "the workers' results differ"
    tokens, epochs, weight = results[0]

    for commit in job.notes("committed"):
        step = commit["step"]
        has_lasted = tokens[step : step + 1] == [commit["token"]]
        assert has_lasted or may_be_lost(commit["time"]), f"committed step {step} was lost"

    shares: dict[tuple[int, int], list[Entry]] = defaultdict(list)
    for share in job.notes("step"):
        shares[share["step"], share["token"]].append(share)
    steps = [shares[step] for step in enumerate(tokens)]
    for number, step in enumerate(steps):
        ranks = sorted(share["rank"] for share in step)
        assert ranks == list(range(step[0]["size"])), f"step {number} had the ranks {ranks}"
    assert weight == sum(index**2 for index in _samples_of(steps)), "the weight is wrong"
    for epoch in range(epochs):
        _check_epoch(epoch, [step for step in steps if step[0]["epoch"] == epoch])


def _check_epoch(epoch: int, steps: list[list[Entry]]) -> None:
    samples, before_last = _samples_of(steps), _samples_of(steps[:-1])
    assert set(samples) == set(range(SAMPLES)), f"epoch {epoch} missed samples"
    assert len(set(before_last)) == len(before_last), f"epoch {epoch} repeated samples"
    assert len(samples) - SAMPLES < steps[-1][0]["size"], f"epoch {epoch} has too much padding"


def _samples_of(steps: list[list[Entry]]) -> list[int]:
    return [index for step in steps for share in step for index in share["batch"]]


def await_commit(job: Job, size: int, after: float = 0) -> None:
    """Wait for a commit at this size, in a generation that began to train after that time."""

    def has_committed() -> bool:
        fresh = {each["token"] for each in job.notes("training") if each["time"] > after}
        return any(c["token"] in fresh and c["size"] == size for c in job.notes("committed"))

    job.await_while_running(has_committed, f"a commit at size {size}")
