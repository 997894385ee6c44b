"""How long survivors took to hear of a fault. That is reported, but fails no job."""

from __future__ import annotations

import statistics
from typing import NamedTuple

from fault_injection.job import SILENCE_LIMIT, Job


class Delay(NamedTuple):
    is_silent: bool
    seconds: float

    @classmethod
    def of(cls, job: Job, ranks: list[int], injected_at: float, is_silent: bool) -> list[Delay]:
        """That of the last of these ranks, if there are any."""
        times = [entry["time"] for entry in job.notes("error") if entry["tag"] in ranks]
        return [cls(is_silent, max(times) - injected_at)] if times else []


def summarise(delays: list[Delay]) -> list[str]:
    lines = []
    for is_silent, name, target in ((False, "death", 1), (True, "silence", SILENCE_LIMIT + 1)):
        seconds = [delay.seconds for delay in delays if delay.is_silent == is_silent]
        if seconds:
            lines.append(
                f"From a {name} to the last survivor's error: median "
                f"{statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s; "
                f"{sum(each <= target for each in seconds)} of {len(seconds)} within {target} s"
            )
    return lines
