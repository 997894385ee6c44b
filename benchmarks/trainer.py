"""A step of Hugging Face's Trainer, with and without `horovodrun --torch-backend hvd`."""

from __future__ import annotations

import math
import statistics
from typing import Iterator

from jobs import DEFAULT, Job, Results
from one_host import horovodrun, job, python
from report import Row, describe_times

PART = "trainer"
OURS, PEER = "--torch-backend hvd", "no flag"


def jobs(samples: int) -> Iterator[Job]:
    for name, flag in (OURS, OURS.split()), (PEER, []):
        yield job(
            (PART, name, DEFAULT), [*horovodrun(2), *flag, *python("time_trainer.py"), samples]
        )


def judge(results: Results) -> Iterator[Row]:
    ours, theirs = (results.best(f"{PART} step", name) for name in (OURS, PEER))
    if not ours:
        return
    speed_up = statistics.median(theirs) / statistics.median(ours)
    losses = [results.best(f"{PART} loss", name)[0] for name in (OURS, PEER)]
    is_right = math.isclose(*losses, rel_tol=1e-3)
    yield Row((f"Trainer's step, {PEER}", describe_times(theirs), ""), True)
    text = f"{describe_times(ours)}, {speed_up:.2f}x" + ("" if is_right else ", WRONG LOSS")
    yield Row((f"Trainer's step, {OURS}", text, "at least 1x"), speed_up >= 1 and is_right)
