"""A job on its own test cluster, observed from outside."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, Dict, Iterable, Mapping, NamedTuple, Sequence

from lab import CHECKOUT, Cluster, Host
from lab.host import HANG_GUARD, Process
from lab.network import delayed_link

from fault_injection.journal import FINISH, JOURNAL

SILENCE_LIMIT = 3
Entry = Dict[str, Any]

_VARIABLES = {"PYTHONPATH": str(CHECKOUT / "tests/cluster")}
_LOOK_PERIOD = 0.02
# Not in a session of its own: the kernel discards Ctrl-Z for a group whose parent is in another.
_IN_OWN_GROUP = (
    *(sys.executable, "-S", "-c"),
    "import os, sys; os.setpgid(0, 0); os.execvp(sys.argv[1], sys.argv[1:])",
)


class Worker(NamedTuple):
    host: str
    pid: int  # As its host sees it.
    tag: int  # The rank that it was started as.

    @classmethod
    def of(cls, entry: Entry) -> Worker:
        return cls(entry["host"], entry["pid"], entry["tag"])


def worker_command(module: str, *arguments: str, **settings: object) -> list[str]:
    return [sys.executable, "-m", f"fault_injection.{module}", *arguments, json.dumps(settings)]


def static_worker(program: str, **settings: object) -> list[str]:
    return worker_command("static_worker", program, **settings)


def hosts_of_ranks(layout: str) -> list[str]:
    """Expand a list such as h1:2,h2:1."""
    places = (place.split(":") for place in layout.split(","))
    return [host for host, slots in places for _ in range(int(slots))]


class Job(contextlib.ExitStack):
    """The hosts of `layout`, and h1, where horovodrun runs. A failure within shows the log."""

    def __init__(self, layout: str, patience: float = HANG_GUARD, round_trip: float = 0) -> None:
        """A `round_trip` joins two hosts by a long link."""
        super().__init__()
        self.layout = layout
        self.ranks = hosts_of_ranks(layout)
        self.launch_times: list[float] = []
        self._patience = patience
        self._entries: list[Entry] = []
        self._programs: list[subprocess.Popen[bytes]] = []
        with contextlib.ExitStack() as undo:
            size = max(int(host[1:]) for host in self.ranks)
            cluster = undo.enter_context(Cluster(size, sshd=size > 1, wired=not round_trip))
            if round_trip:
                one, other = cluster.hosts
                undo.enter_context(delayed_link(one, other, round_trip / 2))
            self.hosts = {host.name: host for host in cluster.hosts}
            self.hosts["h1"].write(JOURNAL, "")
            self._journal = undo.enter_context(self.hosts["h1"].path(JOURNAL).open("rb"))
            self._errors = undo.enter_context(tempfile.TemporaryFile("a+b"))
            undo.callback(self._collect_programs)
            undo.push(self._show_log)
            self.push(undo.pop_all())

    def launch(
        self, command: Sequence[str], *options: object, size: int | None = None, **streams: Any
    ) -> None:
        """The default `size` fills the layout."""
        self.launch_times.append(time.monotonic())
        limit = ("--gloo-timeout-seconds", SILENCE_LIMIT)
        hosts = ("-H", self.layout)
        if "--min-np" in options and "," not in self.layout:  # -H would need two hosts.
            hosts = ("--host-discovery-script", f"echo {self.layout}")
        launcher = ["horovodrun", "-np", size or len(self.ranks), *hosts, *limit, *options]
        self.start("h1", [*launcher, *command], **streams)

    def start(
        self,
        host: str,
        command: Sequence[object],
        variables: Mapping[str, str] | None = None,
        **streams: Any,
    ) -> None:
        """Start a launcher. It gets a process group of its own, as from a shell."""
        how = self.hosts[host].command(*command, variables={**_VARIABLES, **(variables or {})})
        streams = {"stdout": subprocess.DEVNULL, "stderr": self._errors, **streams}
        how["args"] = [*_IN_OWN_GROUP, *how["args"]]
        self._programs.append(subprocess.Popen(**how, **streams, stdin=subprocess.DEVNULL))

    def notes(self, kind: str) -> list[Entry]:
        while (line := self._journal.readline()).endswith(b"\n"):
            self._entries.append(json.loads(line))
        self._journal.seek(-len(line), os.SEEK_CUR)
        return [entry for entry in self._entries if entry["kind"] == kind]

    def await_notes(self, kind: str, count: int | None = None) -> list[Entry]:
        """By default, one for each rank."""
        wanted = len(self.ranks) if count is None else count
        self.await_that(lambda: len(self.notes(kind)) >= wanted, f"{wanted} notes of '{kind}'")
        return self.notes(kind)

    def await_that(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + self._patience
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited in vain for {what}")
            time.sleep(_LOOK_PERIOD)

    def await_while_running(self, condition: Callable[[], object], what: str) -> None:
        self.await_that(lambda: self.has_ended() or condition(), what)
        assert condition(), f"the job ended before {what}"

    def workers(self) -> list[Worker]:
        """All that have ever started, oldest first."""
        return [Worker.of(entry) for entry in self.notes("started")]

    def worker(self, tag: int) -> Worker:
        return next(worker for worker in self.workers() if worker.tag == tag)

    def errors(self) -> dict[int, str]:
        """The HorovodInternalError of each rank that has had one."""
        return {entry["tag"]: entry["message"] for entry in self.notes("error")}

    def processes(self, host: str, name: str | None = None) -> list[Process]:
        """The job's processes. sshd is left out: it cannot know that its client was cut off."""
        found = (each for each in self.hosts[host].processes() if not each.name.startswith("sshd"))
        return [each for each in found if name in (None, each.name)]

    def pid_of(self, worker: Worker) -> int | None:
        """The worker's process id outside the cluster, or None if it is dead."""
        for process in self.processes(worker.host):
            with contextlib.suppress(OSError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                if status.split("NSpid:")[1].splitlines()[0].split()[-1] == str(worker.pid):
                    return process.pid
        return None

    def launcher_pid(self) -> int:
        return Host.pid_of(self._launcher)

    def resume_launcher(self) -> None:
        """Resume as `fg` does. nsenter stops when its child does, so it needs the signal too."""
        for program in self._programs:
            os.killpg(program.pid, signal.SIGCONT)

    def has_ended(self) -> bool:
        return all(program.poll() is not None for program in self._programs)

    def tell_to_finish(self) -> None:
        self.hosts["h1"].write(FINISH, "")

    def await_end(self) -> int:
        """Return the launcher's status, once nothing of the job is left on any host."""
        self.await_that(self.has_ended, "the end of the job")
        for name, host in self.hosts.items():
            self.await_clean(name)
            assert list(host.path("/dev/shm").iterdir()) == [], f"a segment is left on {name}"
        assert self.notes("wrong result") == []
        return self._launcher.returncode

    def await_clean(self, host: str) -> None:
        self.await_that(lambda: not self.processes(host), f"the last process on {host} to end")

    def log(self) -> list[str]:
        """The launcher's error output."""
        descriptor = self._errors.fileno()
        text = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        return text.decode(errors="replace").splitlines()

    def launcher_messages(self) -> list[str]:
        """The launcher's own messages."""
        own = "horovodrun: "
        return [line[len(own) :] for line in self.log() if line.startswith(own)]

    @property
    def _launcher(self) -> subprocess.Popen[bytes]:
        """That of the latest `launch`, or else the first program."""
        return self._programs[max(len(self.launch_times) - 1, 0)]

    def _show_log(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, (AssertionError, TimeoutError)):
            # Without the frames of the ranks' tracebacks.
            lines = [line for line in self.log() if "<stderr>:  " not in line][-40:]
            left = [(name, each.name) for name in self.hosts for each in self.processes(name)]
            error.args = ("\n".join([str(error), *lines, f"Still running: {left}"]),)

    def _collect_programs(self) -> None:
        """Reap our children first, since stopping a host waits until its processes are reaped."""
        for program in self._programs:
            if program.poll() is None:
                with contextlib.suppress(OSError, IndexError):
                    os.kill(Host.pid_of(program), signal.SIGKILL)
                program.send_signal(signal.SIGCONT)
            program.wait()


def send_signal(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
