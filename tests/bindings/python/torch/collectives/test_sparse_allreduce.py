"""sparse_allreduce_async."""

import pytest
import torch
from sample_tensors import assert_same, sample, samples

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_layout")


def test_the_result_is_sparse_and_holds_the_entries_of_all_ranks():
    for dtype in (torch.float32, torch.float64, torch.int64):
        for sparse_dimensions in (1, 2, 3):
            tensor = sample(hvd.rank(), (4, 3, 2), dtype).to_sparse(sparse_dimensions)
            result = hvd.sparse_allreduce_async(tensor, "sparse", hvd.Sum)()
            assert (result.layout, result.sparse_dim()) == (torch.sparse_coo, sparse_dimensions)
            assert not result.is_coalesced()
            assert_same(result.to_dense(), samples((4, 3, 2), dtype).sum(0))


def test_average_divides_and_any_other_op_sums():
    tensor = sample(hvd.rank(), (9,)).to_sparse()
    average = hvd.sparse_allreduce_async(tensor, "average", hvd.Average)
    other = hvd.sparse_allreduce_async(tensor, "other", hvd.Max)
    assert_same(other().to_dense(), samples((9,)).sum(0))
    torch.testing.assert_close(average().to_dense(), samples((9,)).mean(0))


def test_the_average_of_integers_is_that_of_the_dense_tensors():
    tensor = torch.tensor([1, 0, -3]).to_sparse()
    assert hvd.sparse_allreduce_async(tensor, None, hvd.Average)().to_dense().tolist() == [1, 0, -3]


def test_an_index_travels_once_and_a_rank_may_have_none():
    count = 1000 if hvd.rank() == 0 else 0
    indices = torch.ones(1, count, dtype=torch.int64)
    tensor = torch.sparse_coo_tensor(indices, torch.ones(count, 2), (5, 2))
    result = hvd.sparse_allreduce_async(tensor, None, hvd.Sum)()
    assert (result._indices().tolist(), result._values().tolist()) == ([[1]], [[1000, 1000]])


def test_different_shapes_are_a_mismatch():
    wait = hvd.sparse_allreduce_async(torch.ones(2 + hvd.rank()).to_sparse(), "culprit", hvd.Sum)
    with pytest.raises(hvd.HorovodInternalError, match=r"Mismatched .* shapes .*culprit"):
        wait()


def test_an_average_that_fits_is_right_at_the_limits_of_its_type():
    for dtype, values in (
        (torch.uint8, [200, 255]),
        (torch.int64, [2**63 - 1, -(2**63)]),
        (torch.float16, [65504, 2**-24]),
    ):
        tensor = torch.tensor(values, dtype=dtype)
        result = hvd.sparse_allreduce_async(tensor.to_sparse(), None, hvd.Average)()
        assert_same(result.to_dense(), tensor)
    uneven = torch.tensor([-7, 7]) * (hvd.rank() == 0)
    result = hvd.sparse_allreduce_async(uneven.to_sparse(), None, hvd.Average)()
    assert result.to_dense().tolist() == [-(7 // hvd.size()), 7 // hvd.size()]
