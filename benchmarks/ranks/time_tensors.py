"""A rank that times one Python library's allreduce, and checks its results.

Usage: time_tensors.py <horovod|torch|mpi4py> <samples> <kind>:<size>:<calls per sample>...

The library "horovod" is whichever package of that name this interpreter has.
"""

from __future__ import annotations

import sys
import time
from typing import Any, Callable

import torch
from python_ranks import join_torch, report
from torch import Tensor

WARM_UP_SAMPLES = 2


class Library:
    """Sums over the ranks. Each method times nothing but the library's own calls."""

    rank: int
    size: int

    def in_place(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        raise NotImplementedError

    def to_new(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        for _ in range(calls):
            tensors = self.in_place([tensors[0].clone()], 1)
        return tensors

    def prepare(self, tensors: list[Tensor]) -> None:
        """Do whatever a program would do only once for these tensors."""

    def all_at_once(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        raise NotImplementedError

    def slowest(self, seconds: float) -> float:
        of_all = torch.zeros(self.size)
        of_all[self.rank] = seconds
        return float(self.in_place([of_all], 1)[0].max())


class Horovod(Library):
    def __init__(self) -> None:
        import horovod.torch as hvd

        hvd.init()
        self.hvd, self.rank, self.size = hvd, hvd.rank(), hvd.size()

    # With a name, since Horovod caches no operation without one.
    def in_place(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        (tensor,), allreduce, op = tensors, self.hvd.allreduce_, self.hvd.Sum
        for _ in range(calls):
            allreduce(tensor, name="sum", op=op)
        return tensors

    def to_new(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        (tensor,), allreduce, op = tensors, self.hvd.allreduce, self.hvd.Sum
        for _ in range(calls):
            tensor = allreduce(tensor, name="sum", op=op)
        return [tensor]

    def prepare(self, tensors: list[Tensor]) -> None:
        self.named = [(f"gradient.{index}", tensor) for index, tensor in enumerate(tensors)]

    def all_at_once(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        hvd, named = self.hvd, self.named
        for _ in range(calls):
            handles = [hvd.allreduce_async_(each, name=name, op=hvd.Sum) for name, each in named]
            for handle in handles:
                hvd.synchronize(handle)
        return tensors


class TorchDistributed(Library):
    def __init__(self) -> None:
        self.rank, self.size = join_torch()

    def in_place(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        for _ in range(calls):
            torch.distributed.all_reduce(tensors[0])
        return tensors

    def all_at_once(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        for _ in range(calls):
            works: Any = [torch.distributed.all_reduce(each, async_op=True) for each in tensors]
            for work in works:
                work.wait()
        return tensors


class Mpi4py(Library):
    def __init__(self) -> None:
        from mpi4py import MPI

        self.mpi, self.world = MPI, MPI.COMM_WORLD
        self.rank, self.size = self.world.rank, self.world.size

    def in_place(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        array, allreduce, in_place = tensors[0].numpy(), self.world.Allreduce, self.mpi.IN_PLACE
        for _ in range(calls):
            allreduce(in_place, array)
        return tensors

    def prepare(self, tensors: list[Tensor]) -> None:
        self.arrays = [tensor.numpy() for tensor in tensors]

    # MPI matches by order, so its quickest way is one blocking call after another.
    def all_at_once(self, tensors: list[Tensor], calls: int) -> list[Tensor]:
        for _ in range(calls):
            for array in self.arrays:
                self.world.Allreduce(self.mpi.IN_PLACE, array)
        return tensors


def resnet50_lengths() -> list[int]:
    """Return the sizes of ResNet-50's 161 parameters, in the order that backward reaches them."""

    def convolution_and_norm(inputs: int, outputs: int, side: int) -> list[int]:
        return [outputs * inputs * side * side, outputs, outputs]

    lengths = convolution_and_norm(3, 64, 7)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for _ in range(blocks):
            lengths += convolution_and_norm(channels, width, 1)
            lengths += convolution_and_norm(width, width, 3)
            lengths += convolution_and_norm(width, 4 * width, 1)
            if channels != 4 * width:  # The shortcut needs a projection.
                lengths += convolution_and_norm(channels, 4 * width, 1)
            channels = 4 * width
    lengths += [1000 * channels, 1000]
    return lengths[::-1]


def measure(library: Library, case: str, samples: int) -> list[float]:
    """Return the seconds that one call took on the slowest rank, for each sample."""
    kind, amount, calls = case.split(":")
    ways: dict[str, tuple[Callable[[list[Tensor], int], list[Tensor]], Callable[[], list[int]]]] = {
        "allreduce": (library.in_place, lambda: [int(amount) // 4]),
        "allreduce-to": (library.to_new, lambda: [int(amount) // 4]),
        "kibibytes": (library.all_at_once, lambda: [256] * int(amount)),
        "resnet": (library.all_at_once, resnet50_lengths),
    }
    reduce, list_lengths = ways[kind]
    lengths = list_lengths()
    pattern = (torch.arange(sum(lengths), dtype=torch.int32) % 97 + 1).float()
    tensors = [torch.empty(length) for length in lengths]
    library.prepare(tensors)
    # Each call sums the results of the last, so this checks them all. For a power of two of ranks
    # the values are exact.
    expected = pattern * float(sum(range(library.size + 1)) * library.size ** (int(calls) - 1))
    seconds = []
    for _ in range(WARM_UP_SAMPLES + samples):
        for tensor, values in zip(tensors, pattern.split(lengths)):
            torch.mul(values, library.rank + 1, out=tensor)
        # The first synchronizes the ranks, and the second finds all of them awake.
        library.slowest(library.slowest(0))
        start = time.perf_counter()
        results = reduce(tensors, int(calls))
        # Before the check, which would take the cores from ranks that are still being timed.
        seconds.append(library.slowest(time.perf_counter() - start) / int(calls))
        if not all(map(torch.equal, results, expected.split(lengths))) or expected[0].isinf():
            sys.exit(f"wrong result for {case}")
    return seconds[WARM_UP_SAMPLES:]


def main() -> None:
    name, samples, *cases = sys.argv[1:]
    torch.set_num_threads(1)
    library = {"horovod": Horovod, "torch": TorchDistributed, "mpi4py": Mpi4py}[name]()
    for case in cases:
        report(library.rank, case, measure(library, case, int(samples)))
    library.slowest(0)


if __name__ == "__main__":
    main()
