"""alltoall in both its forms."""

import pytest
import torch
from sample_tensors import DTYPES, LAYOUTS, assert_same, sample

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_layout")


def uneven_splits(sender):
    return [(sender + 2 * receiver) % 3 for receiver in range(hvd.size())]


def parts_for(receiver, input_of, splits_of):
    return [
        input_of(sender)[: sum(splits_of(sender))].split(splits_of(sender))[receiver]
        for sender in range(hvd.size())
    ]


def check_both_forms(input_of, splits_of):
    parts = parts_for(hvd.rank(), input_of, splits_of)
    expected = torch.cat(parts), torch.tensor(list(map(len, parts)), dtype=torch.int32)
    tensor, splits = input_of(hvd.rank()), splits_of(hvd.rank())
    assert_same(hvd.alltoall(tensor, splits), expected)
    handle = hvd.alltoall_async(tensor, torch.tensor(splits, dtype=torch.int32))
    assert_same(hvd.synchronize(handle), expected)
    assert_same(tensor, input_of(hvd.rank()))


def test_uneven_parts_of_any_type_arrive_in_the_order_of_their_senders():
    for dtype in DTYPES:
        check_both_forms(
            lambda rank, dtype=dtype: sample(rank, (sum(uneven_splits(rank)), 3), dtype),
            uneven_splits,
        )


def test_any_strides_and_rows_beyond_the_splits_stay_unsent():
    for arrange in LAYOUTS.values():
        check_both_forms(
            lambda rank, arrange=arrange: arrange(sample(rank, (9, 3, 4, 5))), uneven_splits
        )


def test_empty_tensors():
    check_both_forms(lambda rank: sample(rank, (0, 3)), lambda _: [0] * hvd.size())
    check_both_forms(lambda rank: sample(rank, (9, 0)), uneven_splits)


def test_large_parts():
    def splits_of(rank):
        return [150_001 * rows for rows in uneven_splits(rank)]

    check_both_forms(lambda rank: sample(rank, (sum(splits_of(rank)),)), splits_of)


def test_without_splits_each_rank_sends_equal_parts_of_its_own_length():
    def input_of(rank):
        return sample(rank, ((rank + 1) * hvd.size(), 2))

    expected = torch.cat(parts_for(hvd.rank(), input_of, lambda rank: [rank + 1] * hvd.size()))
    assert_same(hvd.alltoall(input_of(hvd.rank())), expected)
    received = torch.arange(1, hvd.size() + 1, dtype=torch.int32)
    assert_same(hvd.synchronize(hvd.alltoall_async(input_of(hvd.rank()))), (expected, received))


def test_a_name_may_come_back_with_other_splits():
    for rows in (1, 1, 2, 0, 1):
        output, _ = hvd.alltoall(torch.full((8,), hvd.rank()), [rows] * hvd.size(), "again")
        assert_same(output, torch.arange(hvd.size()).repeat_interleave(rows))


def test_the_gradient_takes_the_way_back_and_is_zero_for_unsent_rows():
    def gradient_of(rank):
        rows = sum(uneven_splits(sender)[rank] for sender in range(hvd.size()))
        return sample(rank + 10, (rows, 2))

    inputs = [sample(rank, (9, 2)).requires_grad_() for rank in range(hvd.size())]
    for rank in range(hvd.size()):
        torch.cat(parts_for(rank, inputs.__getitem__, uneven_splits)).backward(gradient_of(rank))

    tensor = sample(hvd.rank(), (9, 2)).requires_grad_()
    output, received = hvd.alltoall(tensor, uneven_splits(hvd.rank()))
    output.backward(gradient_of(hvd.rank()))
    assert_same(tensor.grad, inputs[hvd.rank()].grad)
    assert not received.requires_grad
