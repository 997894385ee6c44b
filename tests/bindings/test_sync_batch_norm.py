"""SyncBatchNorm, beside PyTorch's batch norm on the joined batches."""

import pytest
import torch
from sample_models import assert_close
from torch import nn

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")

ORDINARY = {0: nn.BatchNorm1d, 1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


def batches(seed, rows, extent=()):
    """Every rank's batch."""
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(count, 3, *extent, generator=generator, dtype=torch.float64) + rank
        for rank, count in enumerate(rows[: hvd.size()])
    ]


def own_rows(joined, rows):
    return joined.split(rows[: hvd.size()])[hvd.rank()]


@pytest.mark.parametrize("rows", [(4, 1, 2), (0, 3, 0)], ids=["uneven", "empty"])
@pytest.mark.parametrize(
    ("extent", "options"),
    [
        ((), {}),
        ((5,), {"momentum": None}),
        ((2, 3), {"affine": False, "eps": 0.1}),
        ((2, 1, 2), {"track_running_stats": False}),
    ],
    ids=str,
)
def test_outputs_gradients_and_statistics_are_those_of_the_joined_batch(extent, options, rows):
    layer = hvd.SyncBatchNorm(3, **options).double()
    reference = ORDINARY[len(extent)](3, **options).double()
    for parameter in reference.parameters():
        parameter.data = torch.tensor([0.5, -2.0, 3.0], dtype=torch.float64)
    layer.load_state_dict(reference.state_dict())

    for step, is_training in enumerate([True, True, True, False]):
        inputs, gradients = batches(step, rows, extent), batches(10 + step, rows, extent)
        joined, own = torch.cat(inputs).requires_grad_(), inputs[hvd.rank()].requires_grad_()
        output, expected = layer.train(is_training)(own), reference.train(is_training)(joined)
        output.backward(gradients[hvd.rank()])
        expected.backward(torch.cat(gradients))
        assert_close(output, own_rows(expected, rows))
        assert_close(own.grad, own_rows(joined.grad, rows))
        assert_close(dict(layer.state_dict()), dict(reference.state_dict()))
    for ours, theirs in zip(layer.parameters(), reference.parameters()):
        assert_close(hvd.allreduce(ours.grad, op=hvd.Sum), theirs.grad)


def test_a_small_variance_survives_a_large_mean():
    rows = (50, 70, 60)
    inputs = [(1e4 + batch / 10).float() for batch in batches(0, rows)]
    layer = hvd.SyncBatchNorm(3, momentum=1.0)
    output = layer(inputs[hvd.rank()])
    joined = torch.cat(inputs).double()
    torch.testing.assert_close(layer.running_var.double(), joined.var(0), rtol=0.01, atol=0)
    expected = own_rows(nn.BatchNorm1d(3).double()(joined), rows)
    torch.testing.assert_close(output.double(), expected, rtol=0, atol=0.03)


def test_autocast_keeps_the_type_and_format_of_the_input_and_sums_in_more_bits():
    rows = (4, 2, 3)
    inputs = [batch.bfloat16() for batch in batches(0, rows, (32, 32))]
    gradients = [batch.bfloat16() for batch in batches(1, rows, (32, 32))]
    joined = torch.cat(inputs).float().requires_grad_()
    own = inputs[hvd.rank()].contiguous(memory_format=torch.channels_last).requires_grad_()
    layer, reference = hvd.SyncBatchNorm(3), nn.BatchNorm2d(3)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(own)
    output.backward(gradients[hvd.rank()])
    expected = reference(joined)
    expected.backward(torch.cat(gradients).float())

    assert output.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(output, own_rows(expected, rows).bfloat16())
    torch.testing.assert_close(own.grad, own_rows(joined.grad, rows).bfloat16())
    torch.testing.assert_close(layer.running_var, reference.running_var)
    assert layer.weight.grad.dtype == torch.float32


def test_evaluation_needs_no_other_rank():
    layer, batch = hvd.SyncBatchNorm(3).eval(), torch.randn(2, 3)
    for _ in range(1 + hvd.rank()):
        torch.testing.assert_close(layer(batch), batch / (1 + 1e-5) ** 0.5)


def test_a_batch_that_is_empty_on_all_ranks_leaves_the_statistics():
    layer = hvd.SyncBatchNorm(3)
    layer(torch.empty(0, 3)).sum().backward()
    assert layer.running_var.tolist() == [1, 1, 1]
    assert layer.weight.grad.tolist() == [0, 0, 0]


def test_inputs_that_cannot_be_normalized_are_refused():
    layer = hvd.SyncBatchNorm(3)
    assert isinstance(layer, nn.modules.batchnorm._BatchNorm)
    for shape, cause in (
        ((3,), "at least 2D"),
        ((4, 1), "has 3 features"),
        ((int(hvd.rank() == 0), 3), "more than 1 value"),
    ):
        with pytest.raises(ValueError, match=cause):
            layer(torch.ones(shape))
