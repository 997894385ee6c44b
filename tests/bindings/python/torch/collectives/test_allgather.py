"""allgather in both its forms."""

import pytest
import torch
from sample_tensors import DTYPES, LAYOUTS, assert_same, sample, samples

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")


def check_both_forms(input_of):
    expected = torch.cat([input_of(rank) for rank in range(hvd.size())])
    assert_same(hvd.allgather(input_of(hvd.rank())), expected)
    assert_same(hvd.synchronize(hvd.allgather_async(input_of(hvd.rank()))), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_uneven_rows_are_joined_in_rank_order(dtype):
    check_both_forms(lambda rank: sample(rank, (2 * rank + 1, 3), dtype))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (2, 0), (1_500_001,)], ids=str)
def test_any_shape(shape):
    check_both_forms(lambda rank: sample(rank, shape))


def test_a_rank_may_have_no_rows():
    check_both_forms(lambda rank: sample(rank, (rank, 2)))


def test_a_name_may_come_back_with_other_rows():
    for step in range(4):
        inputs = [sample(rank, (1 + step * rank % 3, 2)) for rank in range(hvd.size())]
        assert_same(hvd.allgather(inputs[hvd.rank()], name="rows"), torch.cat(inputs))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout):
    check_both_forms(lambda rank: LAYOUTS[layout](sample(rank, (2, 3, 4, 5))))


def test_the_gradient_is_this_ranks_rows_of_the_average():
    tensor = torch.ones(hvd.rank() + 1, 2, requires_grad=True)
    gathered = hvd.allgather(tensor)
    gathered.backward(sample(hvd.rank(), gathered.shape))
    shares = samples(gathered.shape).mean(0).split([rank + 1 for rank in range(hvd.size())])
    torch.testing.assert_close(tensor.grad, shares[hvd.rank()])


def test_a_scalar_is_refused():
    with pytest.raises(IndexError, match="rank-zero tensor"):
        hvd.allgather(torch.tensor(1.0))
    handle = hvd.allgather_async(torch.tensor(1.0))
    with pytest.raises(hvd.HorovodInternalError, match="rank-zero tensor"):
        hvd.synchronize(handle)


def test_objects_of_any_type_and_size_are_gathered():
    objects = [None, {"text": "x" * 100_000}, (1, 2.5)][: hvd.size()]
    assert hvd.allgather_object(objects[hvd.rank()]) == objects
