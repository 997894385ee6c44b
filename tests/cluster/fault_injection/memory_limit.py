"""A memory cgroup below our own, of version 1 or 2."""

from __future__ import annotations

import contextlib
import os
import signal
import tempfile
from pathlib import Path
from typing import Iterator

from lab.host import wait_until

_LIMIT = str(32 * 2**20)
_ROOT = Path("/sys/fs/cgroup")


@contextlib.contextmanager
def little_memory(pid: int) -> Iterator[None]:
    """Let this process have 32 MiB more. The block ends when the process has."""
    entries = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {name: path.lstrip("/") for _, names, path in entries for name in names.split(",")}
    with contextlib.ExitStack() as undo:
        if "memory" in own:
            parent = _ROOT / "memory" / own["memory"]
            limits = {"memory.limit_in_bytes": _LIMIT, "memory.memsw.limit_in_bytes": _LIMIT}
        else:
            parent = _ROOT / own[""]
            limits = {"memory.max": _LIMIT, "memory.swap.max": "0"}
            _hand_down_memory(parent, undo)
        group = _make_group(parent, undo)
        for index, (name, value) in enumerate(limits.items()):
            if index == 0 or (group / name).exists():  # Swap may not be accounted for.
                (group / name).write_text(value)
        (group / "cgroup.procs").write_text(str(pid))
        try:
            yield
            wait_until(lambda: not _members(group), "the kernel to end the process")
        finally:
            for member in _members(group):
                os.kill(member, signal.SIGKILL)
            wait_until(lambda: not _members(group), "the cgroup to empty")


def _hand_down_memory(parent: Path, undo: contextlib.ExitStack) -> None:
    """Version 2 gives a group's children a controller only while it has no processes itself."""
    control = parent / "cgroup.subtree_control"
    if "memory" in control.read_text().split():
        return
    aside = _make_group(parent, undo)
    undo.callback(_move_all, aside, parent)
    _move_all(parent, aside)
    control.write_text("+memory")
    undo.callback(control.write_text, "-memory")


def _make_group(parent: Path, undo: contextlib.ExitStack) -> Path:
    group = Path(tempfile.mkdtemp(prefix="roundel-", dir=parent))
    undo.callback(group.rmdir)
    return group


def _move_all(source: Path, target: Path) -> None:
    for pid in _members(source):
        with contextlib.suppress(ProcessLookupError):
            (target / "cgroup.procs").write_text(str(pid))


def _members(group: Path) -> list[int]:
    return [int(pid) for pid in (group / "cgroup.procs").read_text().split()]
