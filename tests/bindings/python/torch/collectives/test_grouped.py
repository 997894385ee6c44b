"""The grouped forms: several tensors as one operation."""

import pytest
import torch
from sample_tensors import DTYPES, LAYOUTS, assert_same, sample, samples

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_layout")


def mixed_group(rank):
    return [
        *(sample(rank, (5, 3), dtype) for dtype in DTYPES),
        *(arrange(sample(rank, (2, 3, 4, 5))) for arrange in LAYOUTS.values()),
        sample(rank, (0, 2)),
        sample(rank, (70_001,)),
    ]


def combine_groups(combine):
    by_rank = [mixed_group(rank) for rank in range(hvd.size())]
    return [combine(torch.stack(each).double()).to(each[0].dtype) for each in zip(*by_rank)]


def assert_group(actual, container, expected):
    assert type(actual) is container
    assert_same(list(actual), list(expected))


def test_allreduce_takes_any_mix_of_types_shapes_and_strides():
    tensors, expected = mixed_group(hvd.rank()), combine_groups(lambda inputs: inputs.sum(0))
    assert_group(hvd.grouped_allreduce(tensors, op=hvd.Sum), list, expected)
    assert_group(hvd.synchronize(hvd.grouped_allreduce_async(tensors, op=hvd.Sum)), tuple, expected)
    assert_same(tensors, mixed_group(hvd.rank()))


def test_in_place_allreduce_returns_its_inputs():
    def asynchronously(tensors, op):
        return hvd.synchronize(hvd.grouped_allreduce_async_(tensors, op=op))

    for reduce in (hvd.grouped_allreduce_, asynchronously):
        tensors = mixed_group(hvd.rank())
        results = reduce(tensors, op=hvd.Max)
        assert_group(results, tuple, combine_groups(lambda inputs: inputs.amax(0)))
        assert list(map(id, results)) == list(map(id, tensors))


def test_allreduce_averages_scales_and_compresses():
    tensors = [sample(hvd.rank(), ()), sample(hvd.rank(), (4,), torch.float64) + 2**-20]
    expected = [6 * samples(()).mean(0), 6 * samples((4,), torch.float64).mean(0)]
    results = hvd.grouped_allreduce(tensors, None, "all", hvd.Compression.fp16, None, 2, 3)
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-4)
    assert_same(results[1], results[1].half().double())


def test_allgather_takes_other_rows_for_each_tensor_and_rank():
    def group(rank):
        return [tensor[(rank + index) % 3 :] for index, tensor in enumerate(mixed_group(rank))]

    expected = [torch.cat(each) for each in zip(*map(group, range(hvd.size())))]
    assert_group(hvd.grouped_allgather(group(hvd.rank())), tuple, expected)
    assert_group(hvd.synchronize(hvd.grouped_allgather_async(group(hvd.rank()))), tuple, expected)


def test_reducescatter_shares_out_each_tensor():
    tensors, sums = mixed_group(hvd.rank()), combine_groups(lambda inputs: inputs.sum(0))
    expected = [each.tensor_split(hvd.size())[hvd.rank()] for each in sums]
    assert_group(hvd.grouped_reducescatter(tensors, op=hvd.Sum), list, expected)
    handle = hvd.grouped_reducescatter_async(tensors, op=hvd.Sum)
    assert_group(hvd.synchronize(handle), tuple, expected)
    assert_same(tensors, mixed_group(hvd.rank()))


def test_an_empty_group_gives_nothing():
    assert hvd.grouped_allreduce([]) == []
    assert hvd.grouped_allgather([]) == ()
    assert hvd.synchronize(hvd.grouped_reducescatter_async([])) == ()


def test_one_name_serves_every_kind_at_once():
    tensor, size = torch.ones(hvd.size()), hvd.size()
    starts = {
        "allreduce": lambda: hvd.allreduce_async(tensor, name="x"),
        "grouped_allreduce": lambda: hvd.grouped_allreduce_async([2 * tensor], name="x"),
        "allgather": lambda: hvd.allgather_async(3 * tensor, "x"),
        "grouped_allgather": lambda: hvd.grouped_allgather_async([4 * tensor], "x"),
        "broadcast": lambda: hvd.broadcast_async(5 * tensor, 0, "x"),
        "alltoall": lambda: hvd.alltoall_async(6 * tensor, None, "x"),
        "reducescatter": lambda: hvd.reducescatter_async(7 * size * tensor, "x"),
        "grouped_reducescatter": lambda: hvd.grouped_reducescatter_async([8 * size * tensor], "x"),
    }
    handles = {kind: starts[kind]() for kind in sorted(starts, reverse=hvd.rank() == 1)}
    results = [hvd.synchronize(handles[kind]) for kind in starts]
    firsts = [(each[0] if isinstance(each, tuple) else each)[0].item() for each in results]
    assert firsts == pytest.approx([1, 2, 3, 4, 5, 6, 7 * size, 8 * size])
