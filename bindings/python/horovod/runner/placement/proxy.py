"""A rank for horovodrun, in the name of a process that it cannot start itself, such as an actor.

It hands its variables to the driver, and ends when it is told to, or when that process has died.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import sys
import threading
import time
from typing import NamedTuple

from horovod.runner.channel import PICKLE_PROTOCOL, Channel
from horovod.runner.ticket import Ticket

LOST = 255  # Only a process's parent learns how it died.

_LOOK_SECONDS = 0.1
# The other variables describe this process, or its post.
_OF_THE_JOB = ("HOROVOD_", "NCCL_SOCKET_IFNAME", "MASTER_", "GROUP_", "ROLE_")
_OF_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class Watch(NamedTuple):
    """An order to end as soon as that process of this host does."""

    pid: int


class Exit(NamedTuple):
    """An order to end now."""

    status: int
    complaint: str = ""


def main() -> int:
    """Return the exit status."""
    channel = Ticket.take_from_environment().dial()
    variables = {name: text for name, text in os.environ.items() if _is_for_the_rank(name)}
    channel.send(pickle.dumps(variables, PICKLE_PROTOCOL))
    ends: queue.SimpleQueue[Exit] = queue.SimpleQueue()
    threading.Thread(target=_obey, args=(channel, ends), daemon=True).start()
    status, complaint = ends.get()
    if complaint:
        print(complaint, file=sys.stderr)
    return status


def _is_for_the_rank(name: str) -> bool:
    is_of_the_job = name.startswith(_OF_THE_JOB) and not name.startswith("HOROVOD_POST_")
    return is_of_the_job or name in _OF_TORCHRUN


def _obey(channel: Channel, ends: queue.SimpleQueue[Exit]) -> None:
    try:
        while isinstance(order := pickle.loads(channel.receive()), Watch):
            threading.Thread(target=_watch, args=(order.pid, ends), daemon=True).start()
        ends.put(order)
    except OSError as error:
        ends.put(Exit(LOST, f"the job's driver is gone: {error}"))


def _watch(pid: int, ends: queue.SimpleQueue[Exit]) -> None:
    # The open file stays that process's, even if another gets its number.
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        while os.pread(file.fileno(), 4096, 0).rpartition(b")")[2].split()[0] != b"Z":
            time.sleep(_LOOK_SECONDS)
    ends.put(Exit(LOST, f"the worker's process, {pid}, has died"))
