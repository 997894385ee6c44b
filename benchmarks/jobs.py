"""Runs the programs that time one contender, and gathers what they measure."""

from __future__ import annotations

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Callable, Mapping, NamedTuple, Sequence

RANKS = Path(__file__).resolve().with_name("ranks")
NATIVE = RANKS.parents[1] / "build/release/bin"
HOROVODRUN = Path(sys.executable).parent / "horovodrun"
JULIA = HOROVODRUN.with_name("julia")
OPEN_MPI = Path(sys.prefix, "openmpi-5")
MPICH = Path(sys.prefix, "mpich-5")
ONECCL = Path(sys.prefix, "oneccl")
DEFAULT = "default"

# "result <case>[/<contender>] <value>...", after whatever a launcher puts before it.
_RESULT = re.compile(r"^(?:\S+:)?result ([^ /]+)(?:/(\S+))? (.+)$", re.MULTILINE)


class Job(NamedTuple):
    part: str  # Cases are named "<part> <what the program calls them>".
    contender: str
    setting: str
    run: Callable[[], str]
    is_repeated: bool = True  # Otherwise it runs only in the first round.


class Results:
    """Every sample, by case, contender and setting."""

    def __init__(self) -> None:
        self.samples: dict[str, dict[str, dict[str, list[float]]]] = defaultdict(dict)

    def add(self, job: Job, output: str) -> None:
        for case, contender, values in _RESULT.findall(output):
            settings = self.samples[f"{job.part} {case}"].setdefault(contender or job.contender, {})
            settings.setdefault(job.setting, []).extend(map(float, values.split()))

    def best(self, case: str, contender: str) -> list[float]:
        """Return the samples of the setting that suits this case best, or none."""
        settings = self.samples.get(case, {}).get(contender, {})
        return min(settings.values(), key=statistics.median, default=[])


def run_here(command: Sequence[object], variables: Mapping[str, str]) -> str:
    """Return the output of a job on this machine."""
    words = [str(word) for word in command]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "GLOO_FOLDER": folder, **variables}
        job = subprocess.run(
            words,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
    if job.returncode != 0:
        sys.exit(f"{job.stderr}\n{' '.join(words)} failed with status {job.returncode}")
    return job.stdout
