"""Runs horovodrun's agents in processes that another system has placed, such as Ray or Spark.

To horovodrun, such a process is just a host that it reaches with `--rsh`. The remote shell is this
module, run as a program. It relays the agent's stdin and stdout through the driver:

    horovodrun <-> `main` <-> `PlacedJob`, in the driver <-> Ray actor or Spark task <-> `Agent`
"""

from __future__ import annotations

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping, Protocol

from horovod.runner.channel import LOOPBACK, Address, Channel, Server
from horovod.runner.launch import find_horovodrun
from horovod.runner.launcher import Launcher, format_interfaces
from horovod.runner.util.threads import in_thread

# With another user's name, horovodrun never takes a host for this machine, or resolves its name.
_USER = "horovod-placed"
# Variables with this prefix tell an agent, and its ranks, about their host's installation.
HOST_PREFIX = "HOROVOD_PLACED_"
_NOT_FOR_OTHER_HOSTS = ("HOROVOD_LIBRARY", "HOROVOD_RUN_", HOST_PREFIX)
_FOR_THE_SHELL = ("HOME", "LD_LIBRARY_PATH", "PYTHONHOME")
# horovodrun's first byte to an agent. An agent that does not get it within a second stops using
# its stdin, and could then outlive its parent. So `main` drops it, and `Agent` supplies it at once.
_STDIN_PROBE = b"\n"
_CHUNK_BYTES = 1 << 16
_EXIT_SECONDS = 10  # An agent kills its ranks and exits as soon as its stdin closes.


class Stream(Protocol):
    """Bytes in both directions. Empty bytes mean the end, and a failure is an OSError."""

    def send(self, data: bytes, /) -> None:
        """Send some bytes."""

    def receive(self) -> bytes:
        """Wait for some bytes."""


def copy(source: Stream, sink: Stream) -> None:
    """Copy one direction, including its end."""
    with contextlib.suppress(OSError):
        while data := source.receive():
            with contextlib.suppress(OSError):  # The other direction notices that `sink` is gone.
                sink.send(data)
    with contextlib.suppress(OSError):
        sink.send(b"")


def relay(source: Stream, sink: Stream) -> None:
    """Copy both directions, and return when `source` has ended."""
    in_thread(copy, (sink, source))
    copy(source, sink)


# ---- In the driver ----


class PlacedJob(contextlib.ExitStack):
    """Sets up a horovodrun whose hosts are placed processes. Close it after the job.

    Args:
        run_agent: Called on its own thread as `run_agent(host, command, shell)`. It starts an
            `Agent` with that command on that host, and calls `relay(shell, agent)`.
        interfaces: The network interfaces to use between hosts, or None for any.

    Attributes:
        addresses: This machine's addresses that the placed processes may be able to reach.
    """

    def __init__(
        self,
        run_agent: Callable[[str, list[str], Channel], object],
        interfaces: Iterable[str] | None,
    ) -> None:
        super().__init__()
        self._interfaces = format_interfaces(interfaces)
        anywhere = ["--num-proc=1", self.fixed_hosts({"anywhere": 1}), *self._interfaces]
        self.addresses = Launcher(anywhere, environment={}, directory="/").ask_addresses()
        with contextlib.ExitStack() as undo:
            self._folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="horovod-")))
            self.offer({})
            server = Server(lambda shell, words: run_agent(words[0], words[1:], shell), LOOPBACK)
            undo.callback(server.close)
            self._write_shell(server.address)
            self.push(undo.pop_all())

    @staticmethod
    def fixed_hosts(slots: Mapping[str, int]) -> str:
        """Return the option for a static job on these hosts, with the ranks in this order."""
        return "--hosts=" + ",".join(_host_entries(slots))

    def offered_hosts(self) -> str:
        """Return the option for an elastic job on the hosts that are passed to `offer`."""
        return f"--host-discovery-script=cat {shlex.quote(str(self._folder / 'hosts'))}"

    def offer(self, slots: Mapping[str, int]) -> None:
        """Set the hosts that an elastic job may use. Call it from one thread at a time."""
        draft = self._folder / "hosts.new"
        draft.write_text("\n".join(_host_entries(slots)))
        draft.replace(self._folder / "hosts")

    def launcher(
        self, options: Iterable[str], variables: Mapping[str, str] | None = None, **streams: Any
    ) -> Launcher:
        """Return the job's horovodrun.

        A rank gets its host's environment, then this process's `HOROVOD_` variables, and then
        `variables`. The rest of this process's environment would describe the wrong host.
        """
        settings = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("HOROVOD_") and not name.startswith(_NOT_FOR_OTHER_HOSTS)
        }
        remote = [
            f"--rsh=/bin/sh {shlex.quote(str(self._folder / 'shell'))}",
            f'--agent-command=exec "${HOST_PREFIX}LAUNCHER"',
        ]
        options = [*options, *remote, *self._interfaces]
        return Launcher(options, {**settings, **(variables or {})}, directory="/", **streams)

    def _write_shell(self, address: Address) -> None:
        """Write the script for `--rsh`. It holds the secret, so its folder is private."""
        variables = {name: os.environ[name] for name in _FOR_THE_SHELL if name in os.environ}
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        variables.update(address.variables())
        lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        python = shlex.quote(os.path.abspath(sys.executable))
        lines.append(f'exec {python} -m horovod.runner.placement "$@"\n')
        (self._folder / "shell").write_bytes(os.fsencode("\n".join(lines)))


def python_on_host(executable: str | None = None) -> list[str]:
    """Return a command that starts Python with the placed process's directory and module path."""
    python = shlex.quote(executable) if executable else f'"${HOST_PREFIX}PYTHON"'
    path = f'"${{PYTHONPATH:+$PYTHONPATH:}}${HOST_PREFIX}PATH"'
    script = f'cd "${HOST_PREFIX}DIRECTORY" && PYTHONPATH={path} exec {python} "$@"'
    return ["/bin/sh", "-c", script, "python"]


def _host_entries(slots: Mapping[str, int]) -> list[str]:
    return [f"{_USER}@{name}:{count}" for name, count in slots.items()]


# ---- In a placed process ----


def host_environment() -> dict[str, str]:
    """Return the environment for an `Agent`: this process's, and where its installation is."""
    # Leave out the interpreter's own folders. It finds them, and they would mislead another Python.
    own = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    folders = [each for each in map(os.path.abspath, sys.path) if not each.startswith(own)]
    return {
        **os.environ,
        f"{HOST_PREFIX}LAUNCHER": find_horovodrun(),
        f"{HOST_PREFIX}PYTHON": os.path.abspath(sys.executable),
        f"{HOST_PREFIX}PATH": os.pathsep.join(folders),
        f"{HOST_PREFIX}DIRECTORY": os.getcwd(),
    }


class _SocketStream:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection = connection

    def send(self, data: bytes) -> None:
        if data:
            self._connection.sendall(data)
        else:
            self._connection.shutdown(socket.SHUT_WR)

    def receive(self) -> bytes:
        return self._connection.recv(_CHUNK_BYTES)


class Agent(_SocketStream):
    """horovodrun's agent as a child process, and the `Stream` of its stdin and stdout.

    If this process dies, the agent's stdin closes, so no rank outlives it.
    """

    def __init__(self, command: list[str], environment: Mapping[str, str]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        self.send(_STDIN_PROBE)
        with theirs:
            theirs.setblocking(True)
            end = theirs.fileno()
            self._process = subprocess.Popen(command, env=environment, stdin=end, stdout=end)

    def close(self) -> None:
        """End the agent and its ranks."""
        with self._connection:
            self._connection.shutdown(socket.SHUT_RDWR)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            self._process.kill()


# ---- In the remote shell ----


def main() -> int:
    """Run `USER@HOST COMMAND...` for horovodrun, which passes one socket as stdin and stdout."""
    host = sys.argv[1].rpartition("@")[2]
    driver = Address.take_from_environment().connect()
    driver.send([host, *sys.argv[2:]])
    os.read(0, len(_STDIN_PROBE))
    relay(driver, _SocketStream(socket.socket(fileno=os.dup(0))))
    # horovodrun ignores both of these if the agent has reported the end of its job.
    print(
        f"the agent on {host} has ended, or the actor or task that ran it. "
        "The agent's errors are in the log of that actor or task",
        file=sys.stderr,
    )
    return 255


if __name__ == "__main__":
    sys.exit(main())
