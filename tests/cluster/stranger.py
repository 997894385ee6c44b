"""Calls every listener of one user's job on this host, without the secret, until told to stop.

It prints a line of JSON for each call that ends: the kind of listener, and all that came back.
Usage: stranger.py <the job's user id> <a file whose appearance stops it>
"""

import contextlib
import itertools
import json
import os
import re
import resource
import selectors
import socket
import sys
from pathlib import Path

CROWD = 300  # More than the handshakes that a listener lets wait.
GREETING_BYTES = 5


def listening_rows(table):
    """Return the listening sockets, which come first. Reading all would miss short-lived ones."""
    with open(f"/proc/net/{table}", "rb", buffering=256) as file:
        file.readline()
        yield from itertools.takewhile(
            lambda row: row[3] == "0A", (line.decode().split() for line in file)
        )


def listeners(uid):
    """Yield the kind, family, address and inode of each."""
    for inode, name in re.findall(
        r"(?m) 00010000 0001 01 +(\d+) @(hvd-[0-9a-f]{32})$", Path("/proc/net/unix").read_text()
    ):
        yield "shared memory", socket.AF_UNIX, "\0" + name, inode
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        for _, local, _, _, _, _, _, owner, _, inode, *_ in listening_rows(table):
            if owner != uid:
                continue
            host, port = local.split(":")
            words = [int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", host)]
            if int(host, 16) == 0:
                yield "every address", socket.AF_INET, ("127.0.0.1", int(port, 16)), inode
            else:
                address = (socket.inet_ntop(family, b"".join(words)), int(port, 16))
                yield "one address", family, address, inode


class Call:
    def __init__(self, selector, kind, family, address, manner):
        self.report = {"kind": kind, "manner": manner, "received": "", "files": 0}
        self.selector = selector
        self.socket = socket.socket(family)
        try:
            self.socket.connect(address)
            # TCP connects a socket to itself if it draws the port of a listener that has closed.
            if self.socket.getsockname() == address:
                raise ConnectionRefusedError
            if manner == "garbage":
                self.socket.send(b"\xff" * 1000)
        except OSError:
            self.socket.close()
        else:
            selector.register(self.socket, selectors.EVENT_READ, self)

    def read(self):
        with contextlib.suppress(OSError):
            data, files, _, _ = self.socket.recvmsg(1 << 16, socket.CMSG_SPACE(64))
            self.report["received"] += data.decode("latin-1")
            self.report["files"] += len(files)
            if self.report["manner"] == "forged" and len(data) == GREETING_BYTES:
                self.socket.send(data + b"\x16\x03\x03\x00\x20" + b"\x01\x00\x00\x1c" + b"s" * 28)
            if data:
                return
        self.end()

    def end(self):
        self.selector.unregister(self.socket)
        self.socket.close()
        print(json.dumps(self.report), flush=True)


def main(uid, stop_file):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    selector = selectors.DefaultSelector()
    sightings = {}
    while not os.path.exists(stop_file):
        for kind, family, address, inode in listeners(uid):
            sightings[inode] = sightings.get(inode, 0) + 1
            # A crowd takes a while, in which the short-lived listeners of set-up would be missed.
            manners = {1: ["silent", "garbage", "forged"], 50: ["crowd"] * CROWD}
            for manner in manners.get(sightings[inode], []):
                Call(selector, kind, family, address, manner)
        for key, _ in selector.select(0):
            key.data.read()
    for key in list(selector.get_map().values()):
        key.data.end()


if __name__ == "__main__":
    main(*sys.argv[1:])
