"""The rank that horovodrun starts in place of a Ray actor, which it cannot start itself.

The proxy sends its environment to the driver, which passes it to the actor. It then exits when the
driver tells it to, or when the actor has died. It is not in `horovod.ray`, which imports Ray.
"""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import time
from typing import NamedTuple

from horovod.runner.channel import Address, Channel
from horovod.runner.placement import HOST_PREFIX
from horovod.runner.util.threads import in_thread

LOST = 255  # The status for a dead actor. Only its parent could learn the real one.

_POLL_SECONDS = 0.1
# The variables that the actor needs. The others describe this process or its host.
_JOB_PREFIXES = ("HOROVOD_", "NCCL_SOCKET_IFNAME", "MASTER_", "GROUP_", "ROLE_")
_TORCHRUN_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class Watch(NamedTuple):
    """An order to exit as soon as this process, on the same host, does."""

    pid: int


class Exit(NamedTuple):
    """An order to print the message and exit now."""

    status: int
    message: str = ""


def main() -> int:
    """Return the exit status."""
    channel = Address.take_from_environment().connect()
    channel.send({name: text for name, text in os.environ.items() if _is_for_the_actor(name)})
    exits: queue.SimpleQueue[Exit] = queue.SimpleQueue()
    in_thread(_follow_orders, (channel, exits))
    status, message = exits.get()
    if message:
        print(message, file=sys.stderr)
    return status


def _is_for_the_actor(name: str) -> bool:
    is_of_the_job = name.startswith(_JOB_PREFIXES) and not name.startswith(HOST_PREFIX)
    return is_of_the_job or name in _TORCHRUN_VARIABLES


def _follow_orders(channel: Channel, exits: queue.SimpleQueue[Exit]) -> None:
    try:
        while isinstance(order := channel.receive(), Watch):
            in_thread(_watch, (order.pid, exits))
        exits.put(order)
    except OSError as error:
        exits.put(Exit(LOST, f"the job's driver is gone: {error}"))


def _watch(pid: int, exits: queue.SimpleQueue[Exit]) -> None:
    # The open file keeps referring to the same process, even if its id is reused.
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
        while os.pread(file.fileno(), 4096, 0).rpartition(b")")[2].split()[0] != b"Z":
            time.sleep(_POLL_SECONDS)
    exits.put(Exit(LOST, f"the worker's process, {pid}, has died"))
