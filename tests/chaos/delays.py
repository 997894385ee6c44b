"""How long survivors took to hear of a fault, or to resume. That is reported, but fails no job."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from fault_injection.job import SILENCE_LIMIT, Job
from tests.chaos.plan import MARGIN

# What each kind of delay measures, and its target in seconds.
_KINDS = {
    "death": ("a death to the last survivor's error", 1),
    "silence": ("a silence to the last survivor's error", SILENCE_LIMIT + 1),
    "outage": ("the end of an outage to the end of the last step", MARGIN),
}


class Delay(NamedTuple):
    kind: str
    seconds: float

    @classmethod
    def of(cls, job: Job, ranks: list[int], injected_at: float, is_silent: bool) -> list[Delay]:
        """That of the last of these ranks, if there are any."""
        times = [entry["time"] for entry in job.notes("error") if entry["tag"] in ranks]
        return [cls("silence" if is_silent else "death", max(times) - injected_at)] if times else []


def summarise(delays: list[Delay]) -> list[str]:
    lines = []
    for kind, (name, target) in _KINDS.items():
        seconds = [delay.seconds for delay in delays if delay.kind == kind]
        if seconds:
            lines.append(
                f"From {name}: median "
                f"{statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s; "
                f"{sum(each <= target for each in seconds)} of {len(seconds)} within {target} s"
            )
    return lines
