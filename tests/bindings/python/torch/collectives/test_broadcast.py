"""broadcast in all its forms."""

import pytest
import torch
from sample_tensors import DTYPES, LAYOUTS, assert_same, sample, samples

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")


def check_every_form(input_of):
    for root in range(hvd.size()):
        tensor, expected = input_of(hvd.rank()), input_of(root)
        assert_same(hvd.broadcast(tensor, root), expected)
        assert_same(hvd.synchronize(hvd.broadcast_async(tensor, root)), expected)
        assert_same(tensor, input_of(hvd.rank()))

        assert hvd.broadcast_(tensor, root) is tensor
        assert_same(tensor, expected)

        tensor = input_of(hvd.rank())
        assert hvd.synchronize(hvd.broadcast_async_(tensor, root)) is tensor
        assert_same(tensor, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_rank_gets_the_roots_values(dtype):
    check_every_form(lambda rank: sample(rank, (5, 7), dtype))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1_500_001,)], ids=str)
def test_any_shape(shape):
    check_every_form(lambda rank: sample(rank, shape))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_may_hold_their_values_under_different_strides(layout):
    arrange = LAYOUTS[layout if hvd.rank() == 1 else "contiguous"]
    check_every_form(lambda rank: arrange(sample(rank, (2, 3, 4, 5))))


def test_the_root_alone_gets_the_average_gradient():
    tensor = torch.ones(6, requires_grad=True)
    hvd.broadcast(tensor, 1).backward(sample(hvd.rank(), (6,)))
    expected = samples((6,)).mean(0) if hvd.rank() == 1 else torch.zeros(6)
    torch.testing.assert_close(tensor.grad, expected)


def test_an_object_comes_from_the_root_whatever_the_others_pass():
    for root in range(hvd.size()):
        original = {"root": root, "data": b"x" * 3_000_000, "double": lambda value: 2 * value}
        result = hvd.broadcast_object(original if hvd.rank() == root else None, root)
        assert (result is original) == (hvd.rank() == root)
        assert (result["root"], result["data"], result["double"](4)) == (root, original["data"], 8)
