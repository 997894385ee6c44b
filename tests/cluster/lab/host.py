"""One host of the test cluster, and ways to run programs on it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

CHECKOUT = Path(__file__).resolve().parents[3]
DAEMONS = Path(sys.prefix) / "cluster-daemons"
USER = "trainer"
UID = 4242
HOME = f"/home/{USER}"
OTHER_USER = "visitor"  # Has an account on every host, and nothing to do with any job.
OTHER_UID = 4300
HANG_GUARD = 60

_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_NAMESPACES = ("--net", "--uts", "--mount", "--ipc", "--pid")


class Process(NamedTuple):
    pid: int  # As seen from outside the cluster.
    name: str
    arguments: list[str]


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + HANG_GUARD
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.01)


class Host:
    """It has its own network, processes, host name, /etc, /home, /run and /tmp."""

    def __init__(self, name: str, state: Path, shared_home: bool, software: Sequence[Path]) -> None:
        self.name = name
        self.pid = 0  # Of its first process.
        boot = Path(__file__).with_name("boot_host.sh")
        home = "shared" if shared_home else "private"
        unshare = ["unshare", *_NAMESPACES, "--kill-child", "--mount-proc"]
        self._keeper = subprocess.Popen(
            [*unshare, "bash", boot, name, state, CHECKOUT, home, *software, DAEMONS / "usr"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": _SYSTEM_PATH},
            start_new_session=True,
        )

    def await_boot(self) -> None:
        assert self._keeper.stdout is not None
        if self._keeper.stdout.readline() != b"ready\n":
            raise RuntimeError(f"{self.name} did not boot; the reason is on stderr")
        self.pid = _child_of(self._keeper.pid)

    def shut_down(self) -> None:
        self._keeper.communicate()

    def command(
        self,
        *arguments: object,
        root: bool = False,
        other_user: bool = False,
        cwd: object = HOME,
        variables: Mapping[str, str] | None = None,
    ) -> dict[str, Any]:
        """Return the arguments for `subprocess.Popen` that run a program on this host."""
        name, uid, home = (OTHER_USER, OTHER_UID, "/tmp") if other_user else (USER, UID, HOME)
        identity = [] if root else [f"--setuid={uid}", f"--setgid={uid}"]
        nsenter = ["nsenter", f"--target={self.pid}", *_NAMESPACES, f"--wdns={cwd}", *identity]
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{_SYSTEM_PATH}",
            "HOME": "/root" if root else home,
            "USER": "root" if root else name,
            "LANG": "C.UTF-8",
            **(variables or {}),
        }
        return {"args": [*nsenter, "--", *map(str, arguments)], "env": environment}

    def run(
        self, *arguments: object, stdin: str = "", **options: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run a program as the user, with the options of `command`, and capture its output."""
        return subprocess.run(
            **self.command(*arguments, **options),
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=HANG_GUARD,
            check=False,
        )

    def check(self, *arguments: object, **options: Any) -> str:
        """Like `run`, but the program must succeed. Return its output."""
        result = self.run(*arguments, **options)
        if result.returncode != 0:
            raise AssertionError(
                f"{arguments} on {self.name} gave {result.returncode}:\n"
                f"{result.stdout}{result.stderr}"
            )
        return result.stdout

    def administer(self, script: str) -> str:
        """Run a shell script as root."""
        return self.check("bash", "-euc", script, root=True, cwd="/")

    @contextlib.contextmanager
    def started(self, *arguments: object, **options: Any) -> Iterator[subprocess.Popen[bytes]]:
        """A running program with unbuffered pipes. Signals for it go to `pid_of(it)`."""
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = self.command(*arguments, **options)
        with subprocess.Popen(**command, **pipes, stdin=subprocess.DEVNULL, bufsize=0) as program:
            try:
                yield program
            finally:
                if program.poll() is None:
                    with contextlib.suppress(OSError, IndexError):
                        os.kill(self.pid_of(program), 9)

    @staticmethod
    def pid_of(program: subprocess.Popen[bytes]) -> int:
        """Entering a host takes a fork, so the program is a child of what we started."""
        return _child_of(program.pid)

    def path(self, path: object) -> Path:
        """Return where a file of this host is seen from outside. Relative paths start at home."""
        return Path(f"/proc/{self.pid}/root{Path(HOME, str(path))}")

    def write(self, path: object, text: str, mode: int = 0o644) -> None:
        """Write a file that belongs to the user."""
        file = self.path(path)
        file.write_text(text)
        file.chmod(mode)
        os.chown(file, UID, UID)

    def processes(self) -> list[Process]:
        """Return the user's live processes."""
        namespace = os.readlink(f"/proc/{self.pid}/ns/pid")
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(folder / "ns/pid") != namespace:
                    continue
                status = (folder / "status").read_text()
                if f"\nUid:\t{UID}\t" in status and "\nState:\tZ" not in status:
                    arguments = (folder / "cmdline").read_text(errors="replace").split("\0")[:-1]
                    name = (folder / "comm").read_text().strip()
                    found.append(Process(int(folder.name), name, arguments))
        return found


def _child_of(pid: int) -> int:
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
