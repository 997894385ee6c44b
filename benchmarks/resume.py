"""The share of training time that `horovodrun --resume-dir` costs, at its default interval."""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path
from typing import Iterator

from jobs import DEFAULT, Job, Results, run_here
from one_host import horovodrun, python
from report import Row

PART = "resume"
MODELS = "mlp", "convnet"
_INTERVAL_SECONDS = 180
_TARGET = 0.02


def jobs(samples: int) -> Iterator[Job]:
    def run() -> str:
        # Not in /tmp, which may be in memory.
        with tempfile.TemporaryDirectory(dir=Path(__file__).parents[1] / "build") as folder:
            program = *python("time_resume.py"), samples, *MODELS
            return run_here([*horovodrun(2), f"--resume-dir={folder}", *program], {})

    yield Job(PART, "Roundel", DEFAULT, run)


def judge(results: Results) -> Iterator[Row]:
    for model in MODELS:
        commits, writes = (
            results.best(f"{PART} {model}:{each}", "Roundel") for each in ("commits", "write")
        )
        if not commits:
            continue
        in_commits, lost = statistics.median(commits), statistics.median(writes)
        share = in_commits + lost / _INTERVAL_SECONDS
        text = f"{share:.2%}: {in_commits:.2%} in commits, and {lost * 1e3:.0f} ms for a write"
        yield Row((f"Cost of --resume-dir, {model}", text, f"under {_TARGET:.0%}"), share < _TARGET)
