"""Adasum as an operation."""

import pytest
import torch
from registered_sets import registered
from sample_tensors import FLOATS, assert_same, sample

import horovod.torch as hvd


def adasum(vectors):
    """Merges neighbours until one is left."""

    def without_half_its_projection(a, b):
        return a - a * a.dot(b) / (2 * a.dot(a)) if a.any() else a

    while len(vectors) > 1:
        vectors = [
            without_half_its_projection(a, b) + without_half_its_projection(b, a)
            for a, b in zip(vectors[::2], vectors[1::2])
        ]
    return vectors[0]


def inputs(length):
    return [sample(rank, (length,), torch.float64) + 1 for rank in range(hvd.size())]


@pytest.mark.usefixtures("on_every_backend")
class TestOnAPowerOfTwo:
    def test_it_follows_the_formula_and_all_ranks_get_the_same_bits(self):
        for dtype in FLOATS:
            for length in (0, 1, 7, 100_003):
                result = hvd.allreduce(inputs(length)[hvd.rank()].to(dtype), op=hvd.Adasum)
                assert result.dtype is dtype
                tolerance = 16 * max(torch.finfo(dtype).eps, 1e-12)
                expected = adasum(inputs(length))
                torch.testing.assert_close(result.double(), expected, rtol=0, atol=tolerance)
                assert_same(hvd.broadcast(result, 0), result)

    def test_orthogonal_vectors_are_summed_and_equal_ones_averaged(self):
        unit = torch.eye(hvd.size())[hvd.rank()]
        assert_same(hvd.allreduce(unit, op=hvd.Adasum), torch.ones(hvd.size()))
        assert_same(hvd.allreduce_(torch.full((2, 3), 5.0), op=hvd.Adasum), torch.full((2, 3), 5.0))

    def test_a_zero_vector_changes_nothing(self):
        tensor = torch.tensor([3.0, 4.0]) * (hvd.rank() == 1)
        assert hvd.allreduce(tensor, op=hvd.Adasum).tolist() == [3, 4]
        assert hvd.allreduce(torch.zeros(2), op=hvd.Adasum).tolist() == [0, 0]

    def test_tensors_that_travel_together_keep_their_own_coefficients(self):
        lengths = range(1, 20)
        tensors = [inputs(length)[hvd.rank()] for length in lengths]
        expected = [6 * adasum(inputs(length)) for length in lengths]
        options = {"op": hvd.Adasum, "prescale_factor": 2, "postscale_factor": 3}
        torch.testing.assert_close(hvd.grouped_allreduce(tensors, **options), expected)
        handles = [hvd.allreduce_async_(tensor, **options) for tensor in tensors]
        torch.testing.assert_close(list(map(hvd.synchronize, handles)), expected)

    def test_the_gradient_is_the_derivative(self):
        vectors = [vector.requires_grad_() for vector in inputs(6)]
        gradients = [sample(rank + 10, (6,), torch.float64) for rank in range(hvd.size())]
        adasum(vectors).backward(sum(gradients))
        tensor = inputs(6)[hvd.rank()].requires_grad_()
        hvd.allreduce(tensor, op=hvd.Adasum).backward(gradients[hvd.rank()])
        torch.testing.assert_close(tensor.grad, vectors[hvd.rank()].grad)


@pytest.mark.usefixtures("on_every_rank")
def test_what_it_cannot_do_is_refused():
    if hvd.size() == 3:
        with pytest.raises(NotImplementedError, match="power of 2"):
            hvd.allreduce(torch.ones(2), op=hvd.Adasum)
    else:
        with pytest.raises(ValueError, match="int64 is not supported"):
            hvd.allreduce(torch.tensor([1]), op=hvd.Adasum)
    with registered([0]) as (first,), pytest.raises(NotImplementedError, match="global process"):
        hvd.grouped_allreduce([torch.ones(2)], op=hvd.Adasum, process_set=first)
