"""allreduce in all its forms."""

import pytest
import torch
from sample_tensors import DTYPES, FLOATS, INTEGERS, LAYOUTS, assert_same, sample, samples

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")


def check_every_form(make_input, expected, **options):
    tensor = make_input()
    assert_same(hvd.allreduce(tensor, **options), expected)
    assert_same(hvd.synchronize(hvd.allreduce_async(tensor, **options)), expected)
    assert_same(tensor, make_input())

    assert hvd.allreduce_(tensor, **options) is tensor
    assert_same(tensor, expected)

    tensor = make_input()
    assert hvd.synchronize(hvd.allreduce_async_(tensor, **options)) is tensor
    assert_same(tensor, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_sum_min_max_and_product(dtype):
    inputs = samples((5, 7), dtype).double()
    for op, expected in (
        (hvd.Sum, inputs.sum(0)),
        (hvd.Min, inputs.amin(0)),
        (hvd.Max, inputs.amax(0)),
        (hvd.Product, inputs.prod(0)),
    ):
        check_every_form(lambda: sample(hvd.rank(), (5, 7), dtype), expected.to(dtype), op=op)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_the_default_is_the_average(dtype):
    expected = samples((33,), dtype).double().mean(0).to(dtype)
    torch.testing.assert_close(hvd.allreduce(sample(hvd.rank(), (33,), dtype)), expected)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_the_average_of_integers_truncates_toward_zero(dtype):
    expected = samples((33,), dtype).double().mean(0).trunc().to(dtype)
    check_every_form(lambda: sample(hvd.rank(), (33,), dtype), expected)


def test_the_average_of_large_integers_keeps_every_digit():
    assert hvd.allreduce(torch.tensor(2**60 + 1)).item() == 2**60 + 1


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 0, 2), (1,) * 40, (3_000_001,)], ids=str)
def test_any_shape(shape):
    check_every_form(lambda: sample(hvd.rank(), shape), samples(shape).sum(0), op=hvd.Sum)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ranks_may_hold_their_values_under_different_strides(layout):
    shape = (2, 3, 4, 5)
    arrange = LAYOUTS[layout if hvd.rank() == 1 else "contiguous"]
    check_every_form(lambda: arrange(sample(hvd.rank(), shape)), samples(shape).sum(0), op=hvd.Sum)


def test_in_place_on_a_view_leaves_the_rest_alone():
    matrix = sample(hvd.rank(), (4, 3))
    expected = matrix.clone()
    expected[:, 1] = samples((4, 3)).sum(0)[:, 1]
    hvd.allreduce_(matrix[:, 1], op=hvd.Sum)
    assert_same(matrix, expected)


def test_an_expanded_input():
    result = hvd.allreduce(sample(hvd.rank(), (3,)).expand(4, 3), op=hvd.Sum)
    assert_same(result, samples((3,)).sum(0).repeat(4, 1))


def test_scaling_goes_before_and_after_the_reduction():
    expected = (samples((9,)) * -0.5).amax(0) * 8
    options = {"op": hvd.Max, "prescale_factor": -0.5, "postscale_factor": 8}
    check_every_form(lambda: sample(hvd.rank(), (9,)), expected, **options)


def test_average_is_a_deprecated_spelling_of_op():
    with pytest.warns(DeprecationWarning, match="average="):
        assert hvd.allreduce(torch.ones(()), False).item() == hvd.size()
    with pytest.warns(DeprecationWarning, match="average="):
        assert hvd.allreduce(torch.ones(()), True).item() == 1
    with pytest.raises(ValueError, match="op parameter supersedes average"):
        hvd.allreduce(torch.ones(()), average=True, op=hvd.Sum)


def test_the_gradient_is_reduced_like_the_input():
    tensor = torch.ones(6, requires_grad=True)
    hvd.allreduce(tensor, op=hvd.Sum, postscale_factor=2).backward(sample(hvd.rank(), (6,)))
    assert_same(tensor.grad, 2 * samples((6,)).sum(0))


def test_in_place_works_on_a_parameter():
    parameter = torch.nn.Parameter(sample(hvd.rank(), (3, 2)).t())
    hvd.allreduce_(parameter, op=hvd.Sum)
    assert parameter.is_leaf
    assert_same(parameter.detach(), samples((3, 2)).sum(0).t())


def test_fp16_compression_rounds_floats_and_restores_their_type():
    tensor = torch.tensor([1 + 2**-12, 0.25 * hvd.rank()], dtype=torch.float64)
    result = hvd.allreduce(tensor, compression=hvd.Compression.fp16, op=hvd.Max)
    assert_same(result, torch.tensor([1, 0.25 * (hvd.size() - 1)], dtype=torch.float64))


def test_fp16_compression_leaves_integers_alone():
    result = hvd.allreduce(torch.tensor(100_001), compression=hvd.Compression.fp16, op=hvd.Sum)
    assert_same(result, torch.tensor(100_001 * hvd.size()))


def test_any_object_with_the_two_methods_is_a_compressor():
    class Signs:
        def compress(self, tensor):
            return tensor.sign().to(torch.int8), tensor.dtype

        def decompress(self, tensor, dtype):
            return tensor.to(dtype)

    result = hvd.allreduce(sample(hvd.rank(), (20,)), compression=Signs(), op=hvd.Sum)
    assert_same(result, samples((20,)).sign().sum(0))


def test_the_short_way_for_plain_tensors_matches_the_long_way_on_another_rank():
    class Subclass(torch.Tensor):
        pass

    values = torch.arange(6.0).reshape(2, 3)
    for disguise in (
        lambda tensor: tensor.as_subclass(Subclass),
        lambda tensor: tensor.t().contiguous().t(),
        lambda tensor: torch._neg_view(-tensor),
        lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
    ):
        for reduce in (hvd.allreduce, hvd.allreduce_, hvd.allreduce_async, hvd.allreduce_async_):
            tensor = values.clone() if hvd.rank() == 0 else disguise(values.clone())
            result = reduce(tensor, name="either way", op=hvd.Sum)
            result = hvd.synchronize(result) if isinstance(result, int) else result
            assert result.tolist() == (values * hvd.size()).tolist()
            assert (result is tensor) == reduce.__name__.endswith("_")
