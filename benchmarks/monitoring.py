"""What the figures of `horovodrun --status` cost a training job that is being watched."""

from __future__ import annotations

import statistics
from typing import Iterator

from jobs import DEFAULT, Job, Results
from one_host import horovodrun, job, python
from report import Row

PART = "monitoring"
OURS = "Roundel"
LIMIT = 0.01
CASES = {"small": "2 small layers", "deep": "100 layers"}


def jobs(samples: int) -> Iterator[Job]:
    yield job((PART, OURS, DEFAULT), [*horovodrun(2), *python("time_monitoring.py"), samples])


def judge(results: Results) -> Iterator[Row]:
    for case, title in CASES.items():
        if shares := results.best(f"{PART} {case}", OURS):
            share = statistics.median(shares)
            cells = f"Status and stragglers, {title}", f"{share:.2%} of training", "under 1%"
            yield Row(cells, share < LIMIT)
