"""Parts that compare every operation on GPU tensors with plain PyTorch on the CPU."""

import functools

import torch

import horovod.torch as hvd
from gpu_check.device import IS_REHEARSAL

FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
DTYPES = torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, *FLOATS
COMBINE = {
    hvd.Sum: torch.add,
    hvd.Average: torch.add,
    hvd.Min: torch.minimum,
    hvd.Max: torch.maximum,
    hvd.Product: torch.mul,
}
COUNTS = (0, 1, 1000) if IS_REHEARSAL else (0, 1, 1000, 70_001)
# A tensor of this size or more is not fused.
UNFUSED_BYTES = 8 << 20


@functools.lru_cache(maxsize=64)
def draw(rank, count):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(0, 4, (count,), generator=generator, dtype=torch.uint8)


def values_of(rank, count, dtype=torch.float32, op=hvd.Sum):
    """They are so small that every order of reduction is exact in every type, up to 8 ranks."""
    values = draw(rank, count)
    return (values.clamp(max=1) if op == hvd.Product and rank >= 4 else values).to(dtype)


def own(count, dtype=torch.float32, op=hvd.Sum):
    return values_of(hvd.rank(), count, dtype, op).cuda()


def reduced(op, count, dtype, scale=1):
    inputs = (values_of(rank, count, torch.uint8, op) for rank in range(hvd.size()))
    total = functools.reduce(COMBINE[op], inputs).double() * scale
    return (total / hvd.size() if op == hvd.Average else total).to(dtype)


def expect(actual, expected, what, **tolerances):
    assert actual.is_cuda, f"{what}: the result is not on a GPU"
    actual = actual.cpu()
    # The exact comparison is many times quicker.
    if actual.dtype != expected.dtype or not torch.equal(actual, expected):
        torch.testing.assert_close(
            actual, expected, equal_nan=True, msg=lambda text: f"{what}: {text}", **tolerances
        )


def operations():
    for check in reductions, gathers, messages, overlapping_sets, join, adasum:
        print(check.__name__)
        check()


def reductions():
    rank, size = hvd.rank(), hvd.size()
    for dtype in DTYPES:
        large = UNFUSED_BYTES // torch.empty(0, dtype=dtype).element_size() + 1
        for op in COMBINE:
            has_large = not IS_REHEARSAL or (dtype, op) == (torch.float64, hvd.Average)
            counts = (*COUNTS, large) if has_large else COUNTS
            results = hvd.grouped_allreduce([own(count, dtype, op) for count in counts], op=op)
            for count, result in zip(counts, results):
                expect(result, reduced(op, count, dtype), f"op {op} of {count} {dtype}")
        scaled = hvd.allreduce_(own(77, dtype), op=hvd.Sum, prescale_factor=2, postscale_factor=1.5)
        expect(scaled, reduced(hvd.Sum, 77, dtype, 3), f"scaling {dtype}")
        for rows in 4 * size, 4 * size + 1:
            share = reduced(hvd.Average, rows, dtype).tensor_split(size)[rank]
            expect(hvd.reducescatter(own(rows, dtype)), share, f"reducescatter of {rows} {dtype}")
    is_last = torch.tensor([rank == size - 1, False]).cuda()
    expect(hvd.allreduce(is_last, op=hvd.Sum), torch.tensor([True, False]), "bool")


def gathers():
    ranks, root = range(hvd.size()), hvd.size() - 1
    for dtype in torch.uint8, torch.bfloat16, torch.float64:
        for rows in [5] * hvd.size(), [1001 * rank for rank in ranks]:
            whole = torch.cat([values_of(rank, rows[rank], dtype) for rank in ranks])
            expect(hvd.allgather(own(rows[hvd.rank()], dtype)), whole, f"allgather of {rows}")
        expect(hvd.broadcast(own(999, dtype), root), values_of(root, 999, dtype), "broadcast")
        splits = list(ranks)
        dealt, _ = hvd.alltoall(own(sum(splits), dtype), splits)
        parts = [values_of(rank, sum(splits), dtype).split(splits)[hvd.rank()] for rank in ranks]
        expect(dealt, torch.cat(parts), "alltoall")


def messages():
    following, previous = (hvd.rank() + 1) % hvd.size(), (hvd.rank() - 1) % hvd.size()
    for count in COUNTS if IS_REHEARSAL else (*COUNTS, UNFUSED_BYTES):
        hvd.send(own(count), following)
        received = hvd.recv(torch.zeros(count).cuda(), previous)
        expect(received, values_of(previous, count), f"a ring of messages with {count} floats")


def overlapping_sets():
    """Neighbouring ranks start the operations of their sets in opposite orders."""
    if hvd.size() < 3:
        return
    sets = [hvd.add_process_set([rank, rank + 1]) for rank in range(hvd.size() - 1)]
    joined = [each for each in sets if each.included()][:: 1 if hvd.rank() % 2 else -1]
    for _ in range(10):
        handles = [hvd.allreduce_async(own(9), op=hvd.Sum, process_set=each) for each in joined]
        for each, handle in zip(joined, handles):
            total = sum(values_of(rank, 9) for rank in each.ranks)
            expect(hvd.synchronize(handle), total, "sets that overlap")
    for each in sets:
        hvd.remove_process_set(each)


def join():
    for step in range(hvd.rank() + 1):
        total = sum(values_of(rank, 9) for rank in range(step, hvd.size()))
        expect(hvd.allreduce(own(9), op=hvd.Sum), total, "beside joined ranks")
    hvd.join()


def adasum():
    """With one host it is the mean. With one rank on each of two, it follows the formula."""
    count = COUNTS[-1]
    expected = reduced(hvd.Average, count, torch.float32)
    if hvd.cross_size() == hvd.size() == 2:
        a, b = (values_of(rank, count, torch.float64) for rank in range(2))
        expected = ((1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b).float()
    expect(hvd.allreduce(own(count), op=hvd.Adasum), expected, "Adasum")


def float16_average():
    """A sum in float16 overflows for the large values, and dividing first loses the small one."""
    # Large tensors are summed in float16, where each addition after the first may round.
    rounding = 0 if hvd.size() <= 2 else hvd.size() * 2**-11
    for value in 40000, 65504, 2**-23:
        for count in 8, 2**20:
            whole = torch.full((count,), value, dtype=torch.float16)
            share = whole.tensor_split(hvd.size())[hvd.rank()]
            for operation, expected in (hvd.allreduce, whole), (hvd.reducescatter, share):
                what = f"{operation.__name__} of {count} times {value}"
                result = operation(whole.cuda(), op=hvd.Average)
                expect(result, expected, what, rtol=rounding, atol=0)


def nan_in_min_and_max():
    """Each rank has NaN in places of its own, so it comes first, last and midway in a reduction."""

    def with_nan(rank, count, dtype):
        values = values_of(rank, count, dtype) - 2
        values[rank :: hvd.size() + 2] = torch.nan
        return values

    for dtype in FLOATS:
        for op in hvd.Min, hvd.Max:
            for count in 21, 2**14 if IS_REHEARSAL else 2**20:
                inputs = [with_nan(rank, count, dtype) for rank in range(hvd.size())]
                result = hvd.allreduce(inputs[hvd.rank()].cuda(), op=op)
                expect(result, functools.reduce(COMBINE[op], inputs), f"op {op} of {count} {dtype}")
