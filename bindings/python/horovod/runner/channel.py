"""Connections between a Python program that runs a job (the *driver*) and the job's processes.

Python does not listen, connect or encrypt. A child horovodrun does that with the code that every
other connection of a job uses, and gives its parent a Unix socket for each connection's plain text.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import struct
import subprocess
import threading
import time
from typing import Any, Callable, NamedTuple

from horovod.runner.launch import find_horovodrun
from horovod.runner.util.threads import in_thread

PICKLE_PROTOCOL = 5  # The newest that Python 3.8 reads.
LOOPBACK = "127.0.0.1"

_SECRET_VARIABLE = "HOROVOD_RUN_SECRET"
_VARIABLES = ("HOROVOD_RUN_ADDR", "HOROVOD_RUN_PORT", _SECRET_VARIABLE)
_LENGTH, _DESCRIPTOR = struct.Struct("!Q"), struct.Struct("i")
_REDIAL_SECONDS = 30


class Address(NamedTuple):
    """Where a `Server` listens, and its secret."""

    hosts: str  # IP addresses, separated by commas.
    port: int
    secret: str

    @classmethod
    def take_from_environment(cls) -> Address:
        """Read the result of `variables`, and hide it from this process's children."""
        hosts, port, secret = map(os.environ.pop, _VARIABLES)
        return cls(hosts, int(port), secret)

    def variables(self) -> dict[str, str]:
        """Return the address as environment variables."""
        return dict(zip(_VARIABLES, map(str, self)))

    def connect(self) -> Channel:
        """Connect to the server, or raise a ConnectionError that says why each host failed."""
        deadline = time.monotonic() + _REDIAL_SECONDS
        while time.monotonic() < deadline:
            channel = self._dial()
            try:
                channel.receive()
                return channel
            except ConnectionError:  # A server that is out of descriptors loses the socket.
                channel.close()
                time.sleep(0.1)
        raise ConnectionError("the job's driver keeps hanging up; it may have too many open files")

    def _dial(self) -> Channel:
        child, link = _start_horovodrun(self.secret, "--connect-for-parent", *map(str, self[:2]))
        with link:
            try:
                connection = _receive_socket(link)
            except EOFError:
                reason = child.communicate()[1].strip()
                raise ConnectionError(f"cannot reach the job's driver: {reason}") from None
        in_thread(child.communicate)  # The child exits when the connection ends.
        return Channel(connection)


class Server:
    """Calls `handle(channel, first_message)` on a new thread for each client, until it is closed.

    Args:
        handle: Serves one client. The channel is closed when it returns, or raises an OSError.
        hosts: The IP addresses at which the clients can reach this machine, separated by commas.
    """

    def __init__(self, handle: Callable[[Channel, Any], object], hosts: str) -> None:
        self._handle, secret = handle, os.urandom(32).hex()
        self._channels: set[Channel] = set()
        self._child, self._link = _start_horovodrun(secret, "--listen-for-parent", hosts)
        if not (port := self._link.recv(16)):
            with self._link:
                raise OSError(f"cannot listen for the job: {self._child.communicate()[1].strip()}")
        self.address = Address(hosts, int(port), secret)
        self._acceptor = in_thread(self._accept)

    def close(self) -> None:
        """Stop listening, and disconnect all clients."""
        self._link.shutdown(socket.SHUT_RDWR)  # A forked child of this process may hold it open.
        self._acceptor.join()
        self._link.close()
        for channel in self._channels.copy():
            channel.shut_down()
        self._child.communicate("stop")  # It first sends what the channels still hold.

    def _accept(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                channel = Channel(_receive_socket(self._link))
                self._channels.add(channel)
                in_thread(self._serve, (channel,))

    def _serve(self, channel: Channel) -> None:
        # A client dials all addresses at once, and closes the spare connections without a message.
        with contextlib.suppress(OSError), contextlib.closing(channel):
            channel.send(None)  # This tells the client that its connection has reached us.
            self._handle(channel, channel.receive())
        self._channels.remove(channel)


class Channel:
    """Sends Python objects over a connection that a child horovodrun encrypts.

    Any thread may send, while one thread receives. Every failure is an OSError.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        self._connection, self._reader = connection, connection.makefile("rb")
        self._send_lock = threading.Lock()

    def send(self, message: object) -> None:
        """Send one message."""
        self.send_pickled(pickle.dumps(message, PICKLE_PROTOCOL))

    def send_pickled(self, data: bytes) -> None:
        """Send a message that is already pickled, so that many channels can share one copy."""
        with self._send_lock:
            self._connection.sendall(_LENGTH.pack(len(data)))
            self._connection.sendall(data)

    def receive(self) -> Any:
        """Wait for one message."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def shut_down(self) -> None:
        """End the connection, and wake the threads that wait on it."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """End the connection and free its socket. No other thread may still receive."""
        self.shut_down()
        with self._send_lock:
            self._reader.close()
            self._connection.close()

    def _read(self, length: int) -> bytes:
        data = self._reader.read(length)
        if len(data) < length:
            raise ConnectionError("the other end closed the connection")
        return data


def _start_horovodrun(secret: str, *arguments: str) -> tuple[subprocess.Popen[str], socket.socket]:
    """Return the child, and the Unix socket that is its stdout."""
    ours, theirs = socket.socketpair()
    with theirs:
        ours.setblocking(True)  # The program may have set a default timeout.
        theirs.setblocking(True)
        child = subprocess.Popen(
            [find_horovodrun(), *arguments],
            env={**os.environ, _SECRET_VARIABLE: secret},
            stdin=subprocess.PIPE,  # A listening child exits at any input, or its end.
            stdout=theirs.fileno(),
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Only the parent should get a Ctrl-C.
        )
    return child, ours


def _receive_socket(link: socket.socket) -> socket.socket:
    """Return the next socket that the child horovodrun passes, or raise EOFError if it exits."""
    while True:
        data, extras, *_ = link.recvmsg(
            1, socket.CMSG_LEN(_DESCRIPTOR.size), socket.MSG_CMSG_CLOEXEC
        )
        if not data:
            raise EOFError
        if extras:  # The kernel drops the socket if this process is out of descriptors.
            (descriptor,) = _DESCRIPTOR.unpack(extras[0][2])
            return socket.socket(fileno=descriptor)
