"""Connections between a Python program that runs a job (the *driver*) and the job's processes.

Python does not listen, connect or authenticate. A child horovodrun does that with the code that
every other connection of a job uses, and passes each authenticated socket back to its parent.
"""

from __future__ import annotations

import contextlib
import hmac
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
_NONCE_BYTES = 32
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
            channel = Channel(self._dial(), is_server=False)
            try:
                channel.agree_on_key(self.secret)
                return channel
            except ConnectionError:  # A server that is out of descriptors loses the socket.
                channel.close()
                time.sleep(0.1)
        raise ConnectionError("the job's driver keeps hanging up; it may have too many open files")

    def _dial(self) -> socket.socket:
        child, link = _start_horovodrun(self.secret, "--connect-for-parent", *map(str, self[:2]))
        with child, link:
            try:
                return _receive_socket(link)
            except EOFError:
                reason = child.communicate()[1].strip()
                raise ConnectionError(f"cannot reach the job's driver: {reason}") from None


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
        self._child.kill()
        self._child.communicate()
        self._link.shutdown(socket.SHUT_RDWR)  # A forked child of this process may hold it open.
        self._acceptor.join()
        self._link.close()
        for channel in self._channels.copy():
            channel.shut_down()

    def _accept(self) -> None:
        with contextlib.suppress(EOFError):
            while True:
                channel = Channel(_receive_socket(self._link), is_server=True)
                self._channels.add(channel)
                in_thread(self._serve, (channel,))

    def _serve(self, channel: Channel) -> None:
        # A client dials all addresses at once, and closes the spare connections without a message.
        with contextlib.suppress(OSError), contextlib.closing(channel):
            channel.agree_on_key(self.address.secret)
            self._handle(channel, channel.receive())
        self._channels.remove(channel)


class Channel:
    """Sends Python objects over an authenticated socket. Every failure is an OSError.

    Unpickling can run code, so the handshake alone is not trusted: an attacker could have relayed
    it. Each message is signed too, with a key that only this connection uses. Each signature covers
    the previous one, so that messages cannot be reordered or repeated.

    Call `agree_on_key` first. After that, any thread may send, while one thread receives.
    """

    def __init__(self, connection: socket.socket, is_server: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setblocking(True)
        self._connection, self._reader = connection, connection.makefile("rb")
        self._is_server = is_server
        self._last_sent, self._last_received = bytes([is_server] * 32), bytes([not is_server] * 32)
        self._send_lock = threading.Lock()

    def agree_on_key(self, secret: str) -> None:
        """Derive the signing key from the secret and a random nonce of each end."""
        ours = os.urandom(_NONCE_BYTES)
        self._connection.sendall(ours)
        theirs = self._read(_NONCE_BYTES)
        nonces = ours + theirs if self._is_server else theirs + ours
        self._key = hmac.digest(secret.encode(), nonces, "sha256")

    def send(self, message: object) -> None:
        """Send one message."""
        self.send_pickled(pickle.dumps(message, PICKLE_PROTOCOL))

    def send_pickled(self, data: bytes) -> None:
        """Send a message that is already pickled, so that many channels can share one copy."""
        with self._send_lock:
            # The length has its own signature, so that a forged one cannot allocate memory.
            for part in (_LENGTH.pack(len(data)), data):
                self._last_sent = self._sign(self._last_sent, part)
                self._connection.sendall(part)
                self._connection.sendall(self._last_sent)

    def receive(self) -> Any:
        """Wait for one message."""
        (length,) = _LENGTH.unpack(self._read_signed(_LENGTH.size))
        return pickle.loads(self._read_signed(length))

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

    def _sign(self, previous: bytes, part: bytes) -> bytes:
        signature = hmac.new(self._key, previous, "sha256")
        signature.update(part)
        return signature.digest()

    def _read(self, length: int) -> bytes:
        data = self._reader.read(length)
        if len(data) < length:
            raise ConnectionError("the other end closed the connection")
        return data

    def _read_signed(self, length: int) -> bytes:
        part = self._read(length)
        self._last_received = expected = self._sign(self._last_received, part)
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise ConnectionError("a message was not signed with the job's secret")
        return part


def _start_horovodrun(secret: str, *arguments: str) -> tuple[subprocess.Popen[str], socket.socket]:
    """Return the child, and the Unix socket that is its stdout."""
    ours, theirs = socket.socketpair()
    with theirs:
        ours.setblocking(True)  # The program may have set a default timeout.
        theirs.setblocking(True)
        child = subprocess.Popen(
            [find_horovodrun(), *arguments],
            env={**os.environ, _SECRET_VARIABLE: secret},
            stdin=subprocess.PIPE,  # A listening child exits when this closes.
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
