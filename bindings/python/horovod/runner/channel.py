"""Signed messages between the Python program that runs a job and the job's processes."""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import struct

PICKLE_PROTOCOL = 5  # Every Python from 3.8 on reads it.

_GREETING_SECONDS = 60
_NONCE_BYTES = 32
_SIGNATURE_BYTES = 32
_LENGTH = struct.Struct("!Q")


class Channel:
    """A connection whose other end knows the job's secret. Every failure is an OSError.

    Unpickling runs code, so nothing is handed on, and no memory is set aside, before its signature
    is checked. A signature holds for one place in one direction of one connection. One thread may
    send while another receives.
    """

    def __init__(self, connection: socket.socket, secret: str, is_caller: bool) -> None:
        self._connection = connection
        self._is_caller = is_caller
        self._counts = {True: 0, False: 0}  # By whether the caller is the sender.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.settimeout(_GREETING_SECONDS)
        ours = os.urandom(_NONCE_BYTES)
        connection.sendall(ours)
        theirs = self._read(_NONCE_BYTES)
        nonces = ours + theirs if is_caller else theirs + ours
        self._key = hmac.digest(secret.encode(), nonces, "sha256")
        self.send(b"")
        self.receive()
        connection.settimeout(None)

    def send(self, message: bytes) -> None:
        """Send one message."""
        for part in (_LENGTH.pack(len(message)), message):
            self._connection.sendall(part)
            self._connection.sendall(self._sign(part, by_caller=self._is_caller))

    def receive(self) -> bytes:
        """Wait for one message."""
        (length,) = _LENGTH.unpack(self._read_signed(_LENGTH.size))
        return self._read_signed(length)

    def hang_up(self) -> None:
        """End the connection for both sides, and wake the threads that wait on it."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Hang up and free the socket, which no other thread may still use."""
        self.hang_up()
        self._connection.close()

    def _sign(self, part: bytes, by_caller: bool) -> bytes:
        self._counts[by_caller] += 1
        place = struct.pack("!?Q", by_caller, self._counts[by_caller])
        signature = hmac.new(self._key, place, "sha256")
        signature.update(part)
        return signature.digest()

    def _read_signed(self, length: int) -> bytes:
        part = self._read(length)
        expected = self._sign(part, by_caller=not self._is_caller)
        if not hmac.compare_digest(self._read(_SIGNATURE_BYTES), expected):
            raise ConnectionError("the other end does not know the job's secret")
        return part

    def _read(self, length: int) -> bytes:
        pieces = []
        while length:
            piece = self._connection.recv(min(length, 1 << 20))
            if not piece:
                raise ConnectionError("the other end closed the connection")
            pieces.append(piece)
            length -= len(piece)
        return b"".join(pieces)
