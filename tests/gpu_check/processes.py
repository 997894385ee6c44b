"""Starts programs so that neither they nor their descendants can hold up or outlive the check."""

import contextlib
import ctypes
import os
import queue
import signal
import subprocess
import threading
import time
import uuid
from pathlib import Path

# A process that has used a GPU may need seconds to die, and holds its memory until then.
DEATH_SECONDS = 8
_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


class Program:
    """A running command. As a context, it kills all processes that the command has started."""

    def __init__(self, command, environment, on_line):
        """Another thread calls `on_line` with each line of the output, as soon as it comes."""
        token = uuid.uuid4().hex
        self._token = f"GPU_CHECK_TOKEN={token}".encode()
        self._events = queue.SimpleQueue()
        self.process = subprocess.Popen(
            command,
            env={**environment, "GPU_CHECK_TOKEN": token},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # If the check itself is killed, the launcher dies too, and its agents end the ranks.
            preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),  # noqa: PLW1509
        )
        self.has_ended = False
        self._reader = threading.Thread(target=self._read, args=(on_line,), daemon=True)
        self._reader.start()

    def _read(self, on_line):
        with self.process.stdout as output:
            for line in output:
                if on_line(line.decode(errors="replace").rstrip("\n")):
                    self._events.put(None)
        self.process.wait()
        self.has_ended = True
        self._events.put(None)

    def wait(self, seconds):
        """Returns early if the program ends, or if `on_line` returns something true."""
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=max(seconds, 0))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        deadline = time.monotonic() + DEATH_SECONDS
        killed = set()
        while True:
            for pid in self._list_processes():
                killed.add(pid)
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.kill()
            killed = set(filter(_is_alive, killed))
            if not killed or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        self._reader.join(timeout=1)

    def describe_threads(self):
        """Yields a line for each thread: its name, its state, and where in Linux it sleeps."""
        for pid in self._list_processes():
            for thread in _list_numbers(f"/proc/{pid}/task"):
                identity, _, fields = _read_proc(pid, f"task/{thread}/stat").rpartition(b") ")
                words = identity + b")", fields[:1], _read_proc(pid, f"task/{thread}/wchan")
                yield f"process {pid}, thread {b' '.join(words).decode(errors='replace')}"

    def _list_processes(self):
        """Descendants are known by an inherited variable, since agents leave our session."""
        everybody = _list_numbers("/proc")
        return [pid for pid in everybody if self._token in _read_proc(pid, "environ").split(b"\0")]


def _list_numbers(folder):
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def _is_alive(pid):
    return _read_proc(pid, "stat").rpartition(b") ")[2][:1] not in (b"", b"Z", b"X")


def _read_proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return b""


def capture(command, environment, seconds):
    """Returns the output of a command, or else a text that says why there is none."""
    lines = []
    try:
        with Program(command, environment, lines.append) as program:
            program.wait(seconds)
            if not program.has_ended:
                lines.append(f"[{command[0]} did not end within {seconds:.0f} s]")
    except OSError as error:
        return f"[{error}]"
    return "\n".join(lines)
