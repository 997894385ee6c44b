"""Times commands by turns, and prints what it measured as JSON. launch.py starts it on a host.

Usage: time_commands.py <samples> <JSON list of commands>
"""

from __future__ import annotations

import contextlib
import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path


def watch_memory(pid: int, has_ended: threading.Event, peaks: list[int]) -> None:
    # The resource usage that wait() reports would count the command's children too.
    while not has_ended.wait(0.05):
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{pid}/status").read_text()
            peaks.extend(map(int, re.findall(r"VmHWM:\s*(\d+)", status)))


def take_sample(command: list[str]) -> dict[str, float]:
    has_ended, peaks = threading.Event(), [0]
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr) as process:
        threading.Thread(target=watch_memory, args=(process.pid, has_ended, peaks)).start()
    seconds = time.perf_counter() - start
    has_ended.set()
    if process.returncode != 0:
        sys.exit(f"{command[0]} failed with status {process.returncode}")
    return {"seconds": seconds, "kibibytes": max(peaks)}


def main() -> None:
    samples, commands = int(sys.argv[1]), json.loads(sys.argv[2])
    rounds = [[take_sample(command) for command in commands] for _ in range(1 + samples)]
    print(json.dumps(list(zip(*rounds[1:]))))  # The first round only warms the caches.


if __name__ == "__main__":
    main()
