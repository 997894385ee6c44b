"""A cable between two hosts that holds each packet for a while. Not every kernel has netem.

Usage: delay_line.py <seconds> <a process of one host> <a process of the other>

Each host gets an interface `eth0`. It prints a line when they exist, and ends with its input.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import fcntl
import os
import select
import struct
import sys
import time

CLONE_NEWNET = 0x40000000
TUNSETIFF = 0x400454CA
TUNSETOFFLOAD = 0x400454D0
IFF_TAP_WITH_OFFLOAD_HEADER = 0x5002
# The hosts leave checksums and segmentation to the cable, which needs neither. That saves CPU.
OFFLOAD_CHECKSUMS_AND_TCP = 0x7
LARGEST_PACKET = 65536 + 64


def plug_into(pid: str) -> int:
    with open(f"/proc/{pid}/ns/net", "rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), "cannot enter the host's network")
    end = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(end, TUNSETIFF, struct.pack("16sH22x", b"eth0", IFF_TAP_WITH_OFFLOAD_HEADER))
    fcntl.ioctl(end, TUNSETOFFLOAD, OFFLOAD_CHECKSUMS_AND_TCP)
    return end


def main() -> None:
    delay = float(sys.argv[1])
    one, other = map(plug_into, sys.argv[2:])
    print(flush=True)
    on_the_way: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while True:
        timeout = max(0, on_the_way[0][0] - time.monotonic()) if on_the_way else None
        for end in select.select([0, one, other], [], [], timeout)[0]:
            if end == 0:
                return
            packet = os.read(end, LARGEST_PACKET)
            on_the_way.append((time.monotonic() + delay, other if end == one else one, packet))
        while on_the_way and on_the_way[0][0] <= time.monotonic():
            with contextlib.suppress(OSError):  # That end is down.
                os.write(*on_the_way.popleft()[1:])


if __name__ == "__main__":
    main()
