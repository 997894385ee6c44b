"""A placed process's side: it stands for a host, and runs what horovodrun would run by SSH."""

from __future__ import annotations

import contextlib
import os
import pickle
import selectors
import subprocess
import sys
import threading
from typing import Mapping

from horovod.runner.channel import Channel
from horovod.runner.executable import find_horovodrun
from horovod.runner.placement import messages
from horovod.runner.placement.messages import CHUNK_BYTES, Order, Report, Role, encode
from horovod.runner.ticket import Ticket

_PARTING_SECONDS = 10  # An agent ends its ranks at once when its input closes.


def serve(
    ticket: Ticket, name: str, details: object = None, variables: Mapping[str, str] | None = None
) -> None:
    """Stand for the host `name` until the job is over. No process of the job outlives this one.

    Args:
        ticket: The registry's.
        name: Letters, digits, '.', '_' and '-'. A later post of that name takes this one's place.
        details: For the driver, as `Registry.posts` gives them.
        variables: For the ranks, beside this process's own.

    Raises:
        ConnectionError: The driver is gone, or cannot be reached.
        RuntimeError: It has dismissed this post while the job goes on.
    """
    environment = {**os.environ, **_describe_installation(), **(variables or {})}
    with contextlib.ExitStack() as stack:
        orders = stack.enter_context(contextlib.closing(ticket.dial()))
        orders.send(encode(Role.POST, name, details))
        while True:
            kind, *order = pickle.loads(orders.receive())
            if kind == Order.LEAVE:
                break
            number, command = order
            channel = stack.enter_context(contextlib.closing(ticket.dial()))
            channel.send(encode(Role.COMMAND, number))
            stack.enter_context(contextlib.closing(_Command(command, environment, channel)))
    if order[0]:
        raise RuntimeError(order[0])


def _describe_installation() -> dict[str, str]:
    # The interpreter finds its own folders, and they would mislead another.
    own = tuple(os.path.join(prefix, "lib") for prefix in (sys.prefix, sys.base_prefix))
    folders = [each for each in map(os.path.abspath, sys.path) if not each.startswith(own)]
    return {
        messages.LAUNCHER_VARIABLE: find_horovodrun(),
        messages.PYTHON_VARIABLE: os.path.abspath(sys.executable),
        messages.PATH_VARIABLE: os.pathsep.join(folders),
        messages.DIRECTORY_VARIABLE: os.getcwd(),
    }


class _Command:
    """A child process whose streams and exit status travel over a channel."""

    def __init__(self, command: list[str], environment: dict[str, str], channel: Channel) -> None:
        self._channel = channel
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe
        )
        self._threads = [
            threading.Thread(target=pump, daemon=True) for pump in (self._feed, self._report)
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._channel.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_PARTING_SECONDS)
        self._process.kill()
        for thread in self._threads:
            thread.join(_PARTING_SECONDS)

    def _feed(self) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as stream:
            while data := self._channel.receive():
                stream.write(data)
                stream.flush()

    def _report(self) -> None:
        stdout, stderr = self._process.stdout, self._process.stderr
        assert stdout is not None
        assert stderr is not None
        with contextlib.suppress(OSError), stdout, stderr, selectors.DefaultSelector() as selector:
            selector.register(stdout, selectors.EVENT_READ, Report.STDOUT)
            selector.register(stderr, selectors.EVENT_READ, Report.STDERR)
            while selector.get_map():
                for key, _ in selector.select():
                    if data := os.read(key.fd, CHUNK_BYTES):
                        self._channel.send(encode(key.data, data))
                    else:
                        selector.unregister(key.fileobj)
            status = self._process.wait()
            self._channel.send(encode(Report.EXIT, 128 - status if status < 0 else status))
