"""Parts that provoke a missing event, an early free, a needless wait or a lack of memory."""

import contextlib
import time

import torch

import horovod.torch as hvd
from gpu_check.device import IS_REHEARSAL, hold, note

COUNT, STEPS = (1 << 14, 12) if IS_REHEARSAL else (1 << 20, 40)
DELAY_SECONDS = 0.005
MIB = 1 << 20
# On a nearly full GPU, this much stays free, and each operation has a result of three times that.
FREE_BYTES = (12 if IS_REHEARSAL else 64) * MIB
# PyTorch takes a block of this size or more from the driver as it is, and rounds up smaller ones.
SMALLEST_BLOCK = 10 * MIB


def total_at(step):
    return sum(step + rank for rank in range(hvd.size()))


def stream_order():
    """The input is late on one side stream, and the output is read at once on another."""
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    extremes = []
    for step in range(STEPS):
        with torch.cuda.stream(producer):
            tensor = torch.zeros(COUNT, device="cuda")
            hold(DELAY_SECONDS if step % hvd.size() == hvd.rank() else 0)
            handle = hvd.allreduce_async(tensor.add_(step + hvd.rank()), op=hvd.Sum)
        with torch.cuda.stream(consumer if step % 3 else producer):
            extremes.append(hvd.synchronize(handle).aminmax())
    torch.cuda.synchronize()
    for step, pair in enumerate(extremes):
        assert [each.item() for each in pair] == [total_at(step)] * 2, f"step {step} is wrong"


def allocator():
    """Each input is dropped at once, and its stream then fills new memory with NaN."""
    side = torch.cuda.Stream()
    results = []
    for step in range(STEPS):
        with torch.cuda.stream(side):
            tensor = torch.full((COUNT,), float(step + hvd.rank()), device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        hold(DELAY_SECONDS)
        results.append(hvd.allreduce(tensor, op=hvd.Sum) if step % 2 else hvd.allgather(tensor))
        del tensor
        with torch.cuda.stream(side):
            [torch.full((COUNT,), torch.nan, device="cuda") for _ in range(3)]
    for step, result in enumerate(results):
        assert result.double().sum().item() == COUNT * total_at(step), f"step {step} is wrong"


def held_process_set():
    """Rank 0 is in two sets. While rank 1's GPU holds up the first, the second must finish."""
    held, free = hvd.add_process_set([0, 1]), hvd.add_process_set([0, 2])
    # Making communicators and loading kernels may wait for the whole GPU, so that comes first.
    overtakes(held, free, 0)
    # On a busy machine, a short hold may be over too soon.
    assert any(overtakes(held, free, seconds) for seconds in (2, 5, 15)), (
        "the set of ranks 0 and 2 waited for the set of ranks 0 and 1"
    )
    for each in held, free:
        hvd.remove_process_set(each)


def overtakes(held, free, seconds):
    """Returns whether an allreduce of `free` ended on its GPUs while that of `held` could not."""
    first, second = (torch.full((1000,), hvd.rank() + 1.0, device="cuda") for _ in range(2))
    released = torch.cuda.Event()
    torch.cuda.synchronize()
    hvd.barrier()
    if hvd.rank() == 1:
        hold(seconds)
        released.record()
    if held.included():
        handle = hvd.allreduce_async_(first, op=hvd.Sum, process_set=held)
        if seconds == 0:
            hvd.synchronize(handle)
    hvd.barrier()
    time.sleep(0.3)  # This lets rank 0 launch its kernel for the held set first.
    if free.included():
        hvd.allreduce_(second, op=hvd.Sum, process_set=free)
        torch.cuda.current_stream().synchronize()
    hvd.barrier()
    has_overtaken = hvd.broadcast_object(not released.query(), root_rank=1)
    if held.included() and seconds > 0:
        hvd.synchronize(handle)
    for tensor, each in (first, held), (second, free):
        if each.included():
            expect_all(tensor, sum(rank + 1 for rank in each.ranks), f"the set {each.ranks}")
    return has_overtaken


def nearly_full_gpu():
    """Operations must find their memory in PyTorch's cache, since the driver has too little."""
    operations = fused_allreduce, fused_allgather, alltoall
    # NCCL connects, and CUDA loads kernels, at the first use. Both need the driver's memory.
    for operation in operations:
        operation()
    for operation in operations:
        free = fill_cache()
        assert free < 2 * FREE_BYTES, f"the check could not fill the GPU: {free} bytes are free"
        operation()
    note(f"The driver had {free // MIB} MiB free, and each result took {3 * FREE_BYTES // MIB} MiB")
    torch.cuda.empty_cache()


def fill_cache():
    """Moves the free memory into the caches of all ranks on this GPU, and returns what is left."""

    def measure():
        hvd.barrier()
        free, _ = torch.cuda.mem_get_info()
        hvd.barrier()
        return free

    def allocate(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    sharers = -(-hvd.size() // torch.cuda.device_count())
    # Each rank first gets a large block for its own needs. Then they take the rest by turns.
    blocks = [allocate(measure() // (sharers + 1))]
    for rank in range(hvd.size()):
        hvd.barrier()
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            while rank == hvd.rank():
                spare = torch.cuda.mem_get_info()[0] - FREE_BYTES
                if spare < SMALLEST_BLOCK:
                    break
                blocks.append(allocate(max(spare // 2, SMALLEST_BLOCK)))
    return measure()


def own_floats(size):
    return torch.full((size // 4,), float(hvd.rank()), device="cuda")


def fused_allreduce():
    results = hvd.grouped_allreduce(list(own_floats(3 * FREE_BYTES).chunk(48)), op=hvd.Sum)
    for result in results:
        expect_all(result, total_at(0), "allreduce")


def fused_allgather():
    for result in hvd.grouped_allgather(list(own_floats(3 * FREE_BYTES // hvd.size()).chunk(48))):
        expect_ranks(result, "allgather")


def alltoall():
    share = 3 * FREE_BYTES // hvd.size() // 4 * 4
    expect_ranks(hvd.alltoall(own_floats(share * hvd.size())), "alltoall")


def expect_ranks(tensor, what):
    for rank, share in enumerate(tensor.chunk(hvd.size())):
        expect_all(share, rank, what)


def expect_all(tensor, value, what):
    assert tensor.numel() > 0, f"the result of {what} is empty"
    assert (tensor.cpu() == value).all(), f"the result of {what} is not {value} everywhere"
