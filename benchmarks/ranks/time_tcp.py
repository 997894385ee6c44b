"""One of two ranks that send each other as many bytes as an allreduce must, over plain TCP.

Usage: time_tcp.py <host of rank 0> <samples> <kind>:<bytes>:<calls per sample>...
"""

from __future__ import annotations

import os
import socket
import sys
import threading
import time

from python_ranks import report

PORT = 29500
# Any socket accepts this much without waiting for its peer.
BUFFERED_BYTES = 4096


def connect(rank: int, host: str) -> socket.socket:
    if rank == 0:
        with socket.create_server((host, PORT)) as server:
            return server.accept()[0]
    while True:
        try:
            return socket.create_connection((host, PORT))
        except ConnectionRefusedError:
            time.sleep(0.01)


def exchange(peer: socket.socket, sent: bytes, room: bytearray) -> None:
    if len(sent) <= BUFFERED_BYTES:
        peer.sendall(sent)
        peer.recv_into(room, len(room), socket.MSG_WAITALL)
        return
    sender = threading.Thread(target=peer.sendall, args=(sent,))
    sender.start()
    peer.recv_into(room, len(room), socket.MSG_WAITALL)
    sender.join()


def main() -> None:
    host, samples, *cases = sys.argv[1:]
    rank = int(os.environ["HOROVOD_RANK"])
    with connect(rank, host) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for case in cases:
            size, calls = map(int, case.split(":")[1:])
            sent, seconds = bytes([rank + 1]) * size, []
            for _ in range(1 + int(samples)):
                room, theirs = bytearray(size), bytearray(8)
                exchange(peer, b"\0", bytearray(1))
                start = time.perf_counter_ns()
                for _ in range(calls):
                    exchange(peer, sent, room)
                own = time.perf_counter_ns() - start
                exchange(peer, own.to_bytes(8, "big"), theirs)
                seconds.append(max(own, int.from_bytes(theirs, "big")) / calls / 1e9)
                if room.count(2 - rank) != size:
                    sys.exit(f"wrong result for {case}")
            report(rank, case, seconds[1:])


if __name__ == "__main__":
    main()
