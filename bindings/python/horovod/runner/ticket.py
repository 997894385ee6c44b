"""The way to a `Listener`."""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import threading
from typing import NamedTuple

from horovod.runner.channel import Channel

_VARIABLES = ("HOROVOD_RUN_ADDR", "HOROVOD_RUN_PORT", "HOROVOD_RUN_SECRET")
_CONNECT_SECONDS = 30


class Ticket(NamedTuple):
    """Where a listener may be reached, and its secret."""

    addresses: str  # With commas between them.
    port: int
    secret: str

    @classmethod
    def take_from_environment(cls) -> Ticket:
        """Read what `variables` gave, and keep it from this process's children."""
        addresses, port, secret = map(os.environ.pop, _VARIABLES)
        return cls(addresses, int(port), secret)

    def variables(self) -> dict[str, str]:
        """Return it as a part of an environment."""
        return dict(zip(_VARIABLES, map(str, self)))

    def on_loopback(self) -> Ticket:
        """Return the ticket for a process on the listener's own host."""
        return self._replace(addresses="127.0.0.1")

    def dial(self) -> Channel:
        """Try all addresses at once, since a wrong one may swallow packets.

        Raises:
            ConnectionError: None answered. The message has the reason of each.
        """
        attempts: queue.SimpleQueue[Channel | str] = queue.SimpleQueue()
        is_first = threading.Lock()

        def attempt(address: str) -> None:
            try:
                with contextlib.ExitStack() as unless_chosen:
                    connection = socket.create_connection((address, self.port), _CONNECT_SECONDS)
                    unless_chosen.enter_context(connection)
                    channel = Channel(connection, self.secret, is_caller=False)
                    if is_first.acquire(blocking=False):
                        unless_chosen.pop_all()
                        attempts.put(channel)
            except OSError as error:
                attempts.put(f"{address}: {error}")

        addresses = self.addresses.split(",")
        for address in addresses:
            threading.Thread(target=attempt, args=(address,), daemon=True).start()
        failures = []
        for _ in addresses:
            result = attempts.get()
            if isinstance(result, Channel):
                return result
            failures.append(result)
        raise ConnectionError(
            f"cannot reach the job's driver on port {self.port}: {'; '.join(failures)}"
        )
