"""Every operation on device tensors, against plain PyTorch on the CPU. Each rank runs it."""

import functools

import torch

import horovod.torch as hvd

DTYPES = [
    *(torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
]
COMBINE = {
    hvd.Sum: torch.add,
    hvd.Average: torch.add,
    hvd.Min: torch.minimum,
    hvd.Max: torch.maximum,
    hvd.Product: torch.mul,
}


def values_of(rank, count, dtype):
    """Small enough that every order of reduction is exact in every type."""
    return torch.randint(0, 4, (count,), generator=torch.Generator().manual_seed(rank)).to(dtype)


def reduced(op, count, dtype, scale=1):
    inputs = [values_of(rank, count, dtype).double() for rank in range(hvd.size())]
    total = functools.reduce(COMBINE[op], inputs) * scale
    return (total / hvd.size() if op == hvd.Average else total).to(dtype)


class Conformance:
    def __init__(self, to_device, to_host, counts):
        self.to_device, self.to_host, self.counts = to_device, to_host, counts
        self.rank, self.size = hvd.rank(), hvd.size()

    def own(self, count, dtype=torch.float32):
        return self.to_device(values_of(self.rank, count, dtype))

    def expect(self, actual, expected, what):
        torch.testing.assert_close(
            self.to_host(actual), expected, msg=lambda text: f"{what}: {text}"
        )

    def run(self):
        self.reductions()
        self.gathers()
        self.messages()
        self.process_sets()
        self.join()
        self.adasum()

    def reductions(self):
        for dtype in DTYPES:
            for op in COMBINE:
                group = [self.own(count, dtype) for count in self.counts]
                results = hvd.grouped_allreduce(group, op=op)
                for count, result in zip(self.counts, results):
                    self.expect(result, reduced(op, count, dtype), f"op {op} of {count} {dtype}")
            scaled = hvd.allreduce_(
                self.own(77, dtype), op=hvd.Sum, prescale_factor=2, postscale_factor=3
            )
            self.expect(scaled, reduced(hvd.Sum, 77, dtype, 6), f"scaling {dtype}")
            for rows in (4 * self.size, 4 * self.size + 1):
                share = reduced(hvd.Average, rows, dtype).tensor_split(self.size)[self.rank]
                self.expect(
                    hvd.reducescatter(self.own(rows, dtype)), share, f"reducescatter {dtype}"
                )
        is_last = self.to_device(torch.tensor([self.rank == self.size - 1, False]))
        self.expect(hvd.allreduce(is_last, op=hvd.Sum), torch.tensor([True, False]), "bool")

    def gathers(self):
        ranks = range(self.size)
        for dtype in (torch.uint8, torch.bfloat16, torch.float64):
            for rows_of in (lambda rank: 5, lambda rank: 1001 * rank):
                whole = torch.cat([values_of(rank, rows_of(rank), dtype) for rank in ranks])
                self.expect(hvd.allgather(self.own(rows_of(self.rank), dtype)), whole, "allgather")
            root = self.size - 1
            self.expect(
                hvd.broadcast(self.own(999, dtype), root), values_of(root, 999, dtype), "broadcast"
            )
            splits = list(ranks)
            dealt, _ = hvd.alltoall(self.own(sum(splits), dtype), splits)
            parts = [values_of(rank, sum(splits), dtype).split(splits)[self.rank] for rank in ranks]
            self.expect(dealt, torch.cat(parts), "alltoall")

    def messages(self):
        following, previous = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        for count in self.counts:
            hvd.send(self.own(count), following)
            received = hvd.recv(self.to_device(torch.zeros(count)), previous)
            self.expect(received, values_of(previous, count, torch.float32), "a ring")

    def process_sets(self):
        if self.size < 3:
            return
        sets = [hvd.add_process_set([rank, rank + 1]) for rank in range(self.size - 1)]
        own = [each for each in sets if each.included()][:: 1 if self.rank % 2 else -1]
        for _ in range(10):
            handles = [
                hvd.allreduce_async(self.own(9), op=hvd.Sum, process_set=each) for each in own
            ]
            for each, handle in zip(own, handles):
                total = sum(values_of(rank, 9, torch.float32) for rank in each.ranks)
                self.expect(hvd.synchronize(handle), total, "sets that overlap")
        for each in sets:
            hvd.remove_process_set(each)

    def join(self):
        for step in range(self.rank + 1):
            total = sum(values_of(rank, 9, torch.float32) for rank in range(step, self.size))
            self.expect(hvd.allreduce(self.own(9), op=hvd.Sum), total, "beside joined ranks")
        hvd.join()

    def adasum(self):
        """With one host it is the mean. With one rank on each of two, it follows the formula."""
        count = self.counts[-1]
        expected = reduced(hvd.Average, count, torch.float32)
        if hvd.cross_size() == self.size == 2:
            a, b = (values_of(rank, count, torch.float64) for rank in range(2))
            expected = ((1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b).float()
        self.expect(hvd.allreduce(self.own(count), op=hvd.Adasum), expected, "Adasum")
