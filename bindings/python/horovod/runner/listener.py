"""A port for those who know its secret."""

from __future__ import annotations

import contextlib
import secrets
import socket
import threading
from typing import Callable

from horovod.runner.channel import Channel
from horovod.runner.ticket import Ticket

_MAX_STRANGERS = 256  # Connections that have yet to prove the secret, beyond the peers' own.


class Listener:
    """Calls `answer` with each peer's channel and first message, in a thread, until closed."""

    def __init__(
        self, answer: Callable[[Channel, bytes], None], peer_count: int, addresses: str
    ) -> None:
        self._answer = answer
        # Every peer dials every address at once.
        self._max_unproven = peer_count * len(addresses.split(",")) + _MAX_STRANGERS
        self._listener = _listen(is_local=addresses == "127.0.0.1")
        self.ticket = Ticket(addresses, self._listener.getsockname()[1], secrets.token_hex(32))
        self._lock = threading.Lock()
        self._sessions: dict[socket.socket, threading.Thread] = {}
        self._unproven: dict[socket.socket, None] = {}  # Oldest first.
        self._is_closed = threading.Event()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """End every connection and thread."""
        self._is_closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        with self._lock:
            threads = list(self._sessions.values())
            for connection in self._sessions:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()

    def _accept(self) -> None:
        while not self._is_closed.is_set():
            try:
                connection, _ = self._listener.accept()
            except OSError:
                self._is_closed.wait(0.1)  # Out of descriptors, unless closed.
                continue
            with self._lock:
                # A peer proves itself at once, so the oldest is a stranger.
                if len(self._unproven) >= self._max_unproven:
                    oldest = next(iter(self._unproven))
                    del self._unproven[oldest]
                    with contextlib.suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
                self._unproven[connection] = None
                thread = threading.Thread(target=self._serve, args=(connection,), daemon=True)
                self._sessions[connection] = thread
                thread.start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            # A stranger, a spare connection or a dead peer. The launcher reports the last.
            with contextlib.suppress(OSError):
                channel = Channel(connection, self.ticket.secret, is_caller=True)
                with self._lock:
                    self._unproven.pop(connection, None)
                # A peer greets on every address, and asks on one.
                self._answer(channel, channel.receive())
        finally:
            with self._lock:
                del self._sessions[connection]
                self._unproven.pop(connection, None)
                connection.close()


def _listen(is_local: bool) -> socket.socket:
    if not is_local and socket.has_dualstack_ipv6():
        return socket.create_server(
            ("::", 0), family=socket.AF_INET6, dualstack_ipv6=True, backlog=socket.SOMAXCONN
        )
    return socket.create_server(("127.0.0.1" if is_local else "", 0), backlog=socket.SOMAXCONN)
