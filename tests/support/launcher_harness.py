"""Runs the real horovodrun, and watches the processes that it starts."""

import contextlib
import os
import re
import select
import subprocess
import sys
import textwrap
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
HOROVODRUN = os.environ.get("HVD_TEST_LAUNCHER") or str(Path(sys.executable).parent / "horovodrun")
HANG_GUARD = 60
TWO_HOSTS = ("-H", "localhost:2,127.0.0.1:2")

_PRELUDE = """\
import os, signal, sys, time
rank = int(os.environ["HOROVOD_RANK"])
def say(*words): os.write(1, " ".join(map(str, words)).encode() + b"\\n")
"""


def python(source):
    """A command that runs `source`, with `rank` and `say` at hand."""
    return [sys.executable, "-S", "-c", _PRELUDE + textwrap.dedent(source)]


def shell(source):
    return ["bash", "-c", source]


def run(*arguments, **options):
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", subprocess.PIPE)
    options.setdefault("stderr", subprocess.PIPE)
    options.setdefault("timeout", HANG_GUARD)
    return subprocess.run([HOROVODRUN, *arguments], check=False, **options)


@contextlib.contextmanager
def started(*arguments, wrapper=(), **options):
    """A running launcher with unbuffered pipes, which is killed if the test leaves it."""
    options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", subprocess.PIPE)
    options.setdefault("stderr", subprocess.PIPE)
    with subprocess.Popen([*wrapper, HOROVODRUN, *arguments], bufsize=0, **options) as launcher:
        try:
            yield launcher
        finally:
            launcher.kill()


def read_until(fd, pattern):
    """Reads no further than the first match of `pattern`, and returns the match."""
    seen = b""
    while not (match := re.search(pattern, seen)):
        assert select.select([fd], [], [], HANG_GUARD)[0], f"no {pattern} after {seen}"
        byte = os.read(fd, 1)
        assert byte, f"no {pattern} in {seen}"
        seen += byte
    return match


def hear(launcher, count):
    """The next `count` lines that ranks print, as sorted (rank, text) pairs."""
    lines = (
        read_until(launcher.stdout.fileno(), rb"\[(\d+)]<stdout>:(.*)\n") for _ in range(count)
    )
    return sorted((int(line[1]), line[2].decode()) for line in lines)


def hear_pids(launcher, count):
    return [int(word) for _, text in hear(launcher, count) for word in text.split()]


def lines_of(output, rank, stream="stdout"):
    tag = f"[{rank}]<{stream}>:".encode()
    return [line[len(tag) :] for line in output.splitlines() if line.startswith(tag)]


def last_line(output):
    return output.decode().splitlines()[-1]


def process_field(pid, name):
    """A field of /proc/<pid>/status, or None if there is no such process."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return re.search(rf"^{name}:\s*(\S+)", status, re.MULTILINE)[1]


def survivors(pids):
    """The processes that are still alive. A zombie is dead: a container may never reap it."""
    return [pid for pid in pids if process_field(pid, "State") not in (None, "Z", "X")]


def eventually(condition):
    deadline = time.monotonic() + HANG_GUARD
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
