"""Tries to make a missing event or an early free show, on a real GPU. Each rank runs it."""

import torch

import horovod.torch as hvd

COUNT = 1 << 20
CYCLES_PER_MILLISECOND = 1_500_000


def dawdle(milliseconds):
    """Keeps the current stream busy, so that the host runs far ahead of it."""
    torch.cuda._sleep(milliseconds * CYCLES_PER_MILLISECOND)


def total_at(step):
    return sum(step + rank for rank in range(hvd.size()))


def stream_order():
    """The input is late on one side stream, and the output is read at once on another."""
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    extremes = []
    for step in range(40):
        with torch.cuda.stream(producer):
            tensor = torch.zeros(COUNT, device="cuda")
            dawdle(5 if step % hvd.size() == hvd.rank() else 0)
            handle = hvd.allreduce_async(tensor.add_(step + hvd.rank()), op=hvd.Sum)
        with torch.cuda.stream(consumer if step % 2 else producer):
            extremes.append(hvd.synchronize(handle).aminmax())
    torch.cuda.synchronize()
    for step, pair in enumerate(extremes):
        assert [each.item() for each in pair] == [total_at(step)] * 2, f"step {step} is wrong"


def allocator():
    """Each input is dropped at once, and its stream then fills new memory with NaN."""
    side = torch.cuda.Stream()
    results = []
    for step in range(40):
        with torch.cuda.stream(side):
            tensor = torch.full((COUNT,), float(step + hvd.rank()), device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        dawdle(5)
        results.append(hvd.allreduce(tensor, op=hvd.Sum) if step % 2 else hvd.allgather(tensor))
        del tensor
        with torch.cuda.stream(side):
            [torch.full((COUNT,), torch.nan, device="cuda") for _ in range(3)]
    for step, result in enumerate(results):
        assert result.double().sum().item() == COUNT * total_at(step), f"step {step} is wrong"
