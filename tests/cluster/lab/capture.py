"""Records the packets on a host's own link, as tcpdump does."""

from __future__ import annotations

import collections
import contextlib
import select
import socket
import struct
import subprocess
import sys
import tempfile
from typing import TYPE_CHECKING, Iterator

if TYPE_CHECKING:
    from lab.host import Host

_EVERY_PROTOCOL = 3  # ETH_P_ALL
_SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = 33, 263, 6


@contextlib.contextmanager
def capture(host: Host) -> Iterator[bytearray]:
    """Yield a buffer. After the block, it has all that crossed the host's eth0 in any direction."""
    seen = bytearray()
    command = ["nsenter", f"--target={host.pid}", "--net", sys.executable, "-I", "-S", __file__]
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile() as file:
        with subprocess.Popen(command, stdin=pipe, stdout=file, stderr=pipe) as recorder:
            assert recorder.stderr is not None
            if (line := recorder.stderr.readline()) != b"ready\n":
                raise RuntimeError(f"cannot capture: {line + recorder.stderr.read()!r}")
            yield seen
            if errors := recorder.communicate()[1]:
                raise RuntimeError(errors.decode())
        file.seek(0)
        seen += file.read()


def _split(frame: bytes) -> tuple[bytes, bytes]:
    """Return a TCP segment's addresses and ports, and its data. Other frames stay whole."""
    if frame[12:14] != b"\x08\x00" or frame[23] != socket.IPPROTO_TCP:
        return b"", frame
    tcp = 14 + 4 * (frame[14] & 15)
    return frame[26:34] + frame[tcp : tcp + 4], frame[tcp + 4 * (frame[tcp + 12] >> 4) :]


def _record() -> None:
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    link.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 28)
    link.bind(("eth0", _EVERY_PROTOCOL))
    print("ready", file=sys.stderr, flush=True)
    # Each connection's data is joined, so that a text is found even if it spans two packets.
    flows: dict[bytes, bytearray] = collections.defaultdict(bytearray)
    while link in select.select([link, sys.stdin], [], [])[0]:
        flow, data = _split(link.recv(1 << 17))
        flows[flow] += data
    if dropped := struct.unpack("II", link.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))[1]:
        sys.exit(f"the capture has missed {dropped} packets")
    sys.stdout.buffer.write(b"".join(flows.values()))


if __name__ == "__main__":
    _record()
