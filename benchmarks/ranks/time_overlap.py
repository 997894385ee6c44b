"""One of two ranks that measure how much of backward and communication run side by side.

Usage: time_overlap.py <host of rank 0> <samples>

In the case "busy", backward computes on the cores that also run both hosts' TCP. In the case
"offloaded" it sleeps, which stands in for a host with a core to spare. The yardstick is a plain
exchange of as many bytes, which starts with backward and sums nothing.
"""

from __future__ import annotations

import copy
import socket
import sys
import threading
import time
from typing import Callable

import torch
from python_ranks import report
from torch import Tensor, nn

import horovod.torch as hvd

LAYERS = 32
WIDTH = 512  # So each layer's gradient has 1 MiB.
PORT = 29500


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
    sender = threading.Thread(target=peer.sendall, args=(sent,))
    sender.start()
    peer.recv_into(room, len(room), socket.MSG_WAITALL)
    sender.join()


def time_on_slowest(action: Callable[[], object]) -> float:
    hvd.barrier()
    start = time.perf_counter()
    action()
    return float(max(hvd.allgather_object(time.perf_counter() - start)))


def gradients(model: nn.Module) -> list[Tensor]:
    return [weight.grad for weight in model.parameters() if weight.grad is not None]


class Race:
    def __init__(self, peer: socket.socket, is_offloaded: bool) -> None:
        torch.manual_seed(0)
        self.plain = nn.Sequential(*[nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)])
        for weight in self.plain.parameters():
            # Otherwise the values would become denormal, which is slow.
            nn.init.orthogonal_(weight)
        self.model = copy.deepcopy(self.plain)
        self.optimizer = hvd.DistributedOptimizer(torch.optim.SGD(self.model.parameters(), lr=0.1))
        torch.manual_seed(1 + hvd.rank())
        self.peer, self.is_offloaded = peer, is_offloaded
        self.sent = b"\1" * (LAYERS * WIDTH * WIDTH * 4)
        self.room = bytearray(self.sent)
        self.effort = 300.0  # The size of a batch, or else the 20 us that each layer sleeps.

    def forward(self, model: nn.Sequential, values: Tensor) -> Tensor:
        model.zero_grad()
        for layer in model:
            values = layer(values)
            if self.is_offloaded:
                values.register_hook(lambda _: time.sleep(self.effort * 20e-6))
        return values.square().mean()

    def backward_beside_exchange(self, loss: Tensor) -> None:
        thread = threading.Thread(target=exchange, args=(self.peer, self.sent, self.room))
        thread.start()
        loss.backward()
        thread.join()

    def backward_and_reduce(self, loss: Tensor) -> None:
        loss.backward()
        self.optimizer.synchronize()

    def take_sample(self) -> tuple[float, float]:
        """Return the share of the transfer that we overlap, and that of the baseline."""
        inputs = torch.randn(1 if self.is_offloaded else round(self.effort), WIDTH)
        loss = self.forward(self.plain, inputs)
        with_tcp = time_on_slowest(lambda: self.backward_beside_exchange(loss))
        backward = time_on_slowest(self.forward(self.plain, inputs).backward)
        self.optimizer.zero_grad()
        loss = self.forward(self.model, inputs)
        with_roundel = time_on_slowest(lambda: self.backward_and_reduce(loss))
        transfer = time_on_slowest(lambda: hvd.grouped_allreduce_(gradients(self.plain)))
        if not all(map(torch.equal, gradients(self.model), gradients(self.plain))):
            sys.exit("the gradients differ from those that were reduced after backward")
        self.effort *= (transfer / backward) ** 0.5  # Keeps the two about equally long.
        total, shorter = backward + transfer, min(backward, transfer)
        return (total - with_roundel) / shorter, (total - with_tcp) / shorter


def main() -> None:
    host, samples = sys.argv[1], int(sys.argv[2])
    torch.set_num_threads(1)
    hvd.init()
    with connect(hvd.rank(), host) as peer:
        for case in ("busy", "offloaded"):
            race = Race(peer, case == "offloaded")
            own, yardstick = zip(*[race.take_sample() for _ in range(3 + samples)][3:])
            report(hvd.rank(), case, own)
            report(hvd.rank(), f"{case}/TCP", yardstick)


if __name__ == "__main__":
    main()
