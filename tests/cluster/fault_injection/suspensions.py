"""Ways to suspend a job for longer than its silence limit. None of them is a fault."""

from __future__ import annotations

import signal
import time
from pathlib import Path

from fault_injection.job import SILENCE_LIMIT, Job, send_signal

SUSPENSIONS = ("Ctrl-Z", "every process", "the launcher alone", "all but the launcher")


def suspend(job: Job, way: str, seconds: float = SILENCE_LIMIT + 2) -> None:
    launcher = job.launcher_pid()
    if way in ("Ctrl-Z", "the launcher alone"):
        send_signal([launcher], signal.SIGTSTP if way == "Ctrl-Z" else signal.SIGSTOP)
        job.await_that(lambda: _is_stopped(launcher), "the launcher to stop")
        time.sleep(seconds)
        job.resume_launcher()
        return
    spared = {launcher} if way == "all but the launcher" else set()
    stopped: set[int] = set()
    # Again, since a process may have forked meanwhile.
    while more := {p.pid for h in job.hosts.values() for p in h.processes()} - stopped - spared:
        send_signal(more, signal.SIGSTOP)
        stopped |= more
    time.sleep(seconds)
    send_signal(stopped, signal.SIGCONT)
    job.resume_launcher()


def _is_stopped(pid: int) -> bool:
    return "\nState:\tT" in Path(f"/proc/{pid}/status").read_text()
