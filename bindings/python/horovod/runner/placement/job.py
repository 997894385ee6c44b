"""Tells horovodrun how to run a job on posts."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterable, Mapping

from horovod.runner.launcher_process import Launcher, spell_interfaces
from horovod.runner.placement import messages
from horovod.runner.placement.registry import Registry

# A host with another user is never taken for this machine, and its name is not looked up.
_USER = "horovod-post"
_NOT_FOR_OTHER_HOSTS = ("HOROVOD_LIBRARY", "HOROVOD_POST_", "HOROVOD_RUN_")
_FOR_THE_SHELL = ("HOME", "LD_LIBRARY_PATH", "PYTHONHOME")


def python_of_post(executable: str | None = None) -> list[str]:
    """Return the command that starts Python in a post's directory, with its module path."""
    python = shlex.quote(executable) if executable else f'"${messages.PYTHON_VARIABLE}"'
    path = f'"${{PYTHONPATH:+$PYTHONPATH:}}${messages.PATH_VARIABLE}"'
    script = f'cd "${messages.DIRECTORY_VARIABLE}" && PYTHONPATH={path} exec {python} "$@"'
    return ["/bin/sh", "-c", script, "python"]


class PlacedJob(contextlib.ExitStack):
    """A registry, and the files that lead horovodrun to it, until it is closed.

    Args:
        post_count: About how many posts will come at once.
        interfaces: The network interfaces to use between hosts, or None for any.
        callbacks: For the `Registry`. They may be called from the moment that a post has `ticket`.
    """

    def __init__(
        self,
        post_count: int,
        interfaces: Iterable[str] | None,
        **callbacks: Callable[[Any], object],
    ) -> None:
        super().__init__()
        self._interfaces = spell_interfaces(interfaces)
        anywhere = ["--num-proc=1", self.fixed_hosts({"post": 1}), *self._interfaces]
        addresses = Launcher(anywhere, environment={}, directory="/").ask_addresses()
        with contextlib.ExitStack() as undo:
            self._folder = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="horovod-")))
            self.offer({})
            self.registry = Registry(addresses, post_count, **callbacks)
            undo.callback(self.registry.close)
            self._write_shell()
            self.push(undo.pop_all())

    @staticmethod
    def fixed_hosts(slots: Mapping[str, int]) -> str:
        """Return the option for a static job on these posts, whose ranks are in this order."""
        return "--hosts=" + ",".join(_entries(slots))

    def offered_hosts(self) -> str:
        """Return the option for an elastic job on the posts that `offer` names."""
        return f"--host-discovery-script=cat {shlex.quote(str(self._folder / 'hosts'))}"

    def offer(self, slots: Mapping[str, int]) -> None:
        """Say which posts an elastic job may use from now on. Call it from one thread at a time."""
        draft = self._folder / "hosts.new"
        draft.write_text("\n".join(_entries(slots)))
        draft.replace(self._folder / "hosts")

    def launcher(
        self, options: Iterable[str], variables: Mapping[str, str] | None = None, **streams: Any
    ) -> Launcher:
        """Return the job's horovodrun.

        Its ranks have their post's variables, then this process's settings of Horovod, and on top
        `variables`. The rest of this process's would describe the wrong host.
        """
        settings = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("HOROVOD_") and not name.startswith(_NOT_FOR_OTHER_HOSTS)
        }
        remote = [
            f"--rsh=/bin/sh {shlex.quote(str(self._folder / 'shell'))}",
            f'--agent-command=exec "${messages.LAUNCHER_VARIABLE}"',
        ]
        options = [*options, *remote, *self._interfaces]
        return Launcher(options, {**settings, **(variables or {})}, directory="/", **streams)

    def _write_shell(self) -> None:
        """The secret is in no argument, and only this user can enter the folder."""
        variables = {name: os.environ[name] for name in _FOR_THE_SHELL if name in os.environ}
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        variables.update(self.registry.ticket.on_loopback().variables())
        lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        python = shlex.quote(os.path.abspath(sys.executable))
        lines.append(f'exec {python} -m horovod.runner.placement.shell "$@"\n')
        (self._folder / "shell").write_bytes(os.fsencode("\n".join(lines)))


def _entries(slots: Mapping[str, int]) -> list[str]:
    return [f"{_USER}@{name}:{count}" for name, count in slots.items()]
