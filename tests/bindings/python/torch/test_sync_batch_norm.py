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

    for step, is_training in enumerate([True, True, True, layer.running_mean is None]):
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


@pytest.mark.parametrize("rows", [(4, 2, 3), (0, 5, 0)], ids=["uneven", "empty"])
@pytest.mark.parametrize("affine", [True, False])
def test_higher_derivatives_are_those_of_the_joined_batch(affine, rows):
    def derivatives(norm, batch, weights):
        torch.manual_seed(0)
        layers = [nn.Conv1d(3, 3, 1), norm(3, affine=affine), nn.Tanh(), norm(3, affine=affine)]
        model, batch = nn.Sequential(*layers).double(), batch.clone().requires_grad_()
        value, found = (model(batch).sin() * weights).sum(), []
        for _ in range(3):
            wanted = [batch, *model.parameters()]
            of_batch, *of_model = torch.autograd.grad(value, wanted, create_graph=True)
            found.append((of_batch, torch.cat([each.flatten() for each in of_model])))
            of_model = found[-1][1]
            if norm is hvd.SyncBatchNorm:
                of_model = hvd.allreduce(of_model, op=hvd.Sum)
            shares = hvd.size() if norm is hvd.SyncBatchNorm else 1
            value = (of_batch.sin() * weights).sum() + of_model.sin().sum() / shares
        return found

    class Plain(nn.BatchNorm1d):
        """By the formula, since PyTorch's own has no correct third derivative."""

        def forward(self, batch):
            variance, mean = torch.var_mean(batch, (0, 2), unbiased=False, keepdim=True)
            output = (batch - mean) / (variance + self.eps).sqrt()
            return output * self.weight[:, None] + self.bias[:, None] if affine else output

    inputs, weights = batches(0, rows, (2,)), batches(1, rows, (2,))
    expected = derivatives(Plain, torch.cat(inputs), torch.cat(weights))
    found = derivatives(hvd.SyncBatchNorm, inputs[hvd.rank()], weights[hvd.rank()])
    for (of_batch, of_model), (of_joined, of_reference) in zip(found, expected):
        torch.testing.assert_close(of_batch, own_rows(of_joined, rows))
        torch.testing.assert_close(hvd.allreduce(of_model, op=hvd.Sum), of_reference)


@pytest.mark.parametrize("tracks", [True, False])
def test_evaluation_needs_no_other_rank(tracks):
    layer, batch = hvd.SyncBatchNorm(3, track_running_stats=tracks), torch.randn(4, 3)
    reference = nn.BatchNorm1d(3, track_running_stats=tracks).eval()
    for _ in range(1 + hvd.rank()):
        torch.testing.assert_close(layer.eval()(batch), reference(batch))


@pytest.mark.parametrize("is_first_use", [True, False])
def test_calls_that_do_not_belong_together_raise_on_all_ranks(is_first_use):
    first, second, batch = hvd.SyncBatchNorm(3), hvd.SyncBatchNorm(3), torch.randn(4, 3)
    is_odd_one = hvd.rank() == 1

    def out_of_step():
        return pytest.raises(hvd.HorovodInternalError, match="out of step in SyncBatchNorm")

    if not is_first_use:
        second(first(batch))
    with out_of_step(), torch.set_grad_enabled(not is_odd_one):
        first(batch)
    with out_of_step():
        (second if is_odd_one else first)(batch)
    assert first.num_batches_tracked == second.num_batches_tracked == int(not is_first_use)
    losses = first(batch).sum(), second(batch).sum()
    with out_of_step():
        losses[is_odd_one].backward()
    loss = first(batch).sum()
    with out_of_step():
        first(batch) if is_odd_one else loss.backward()


def test_a_rank_may_build_layers_of_its_own():
    for owner in range(hvd.size()):  # In turn, so that all have built equally many afterwards.
        if hvd.rank() == owner:
            hvd.SyncBatchNorm(3)
        output = hvd.SyncBatchNorm(1, eps=0)(torch.tensor([[-2.0], [2.0]]))
        assert output.tolist() == [[-1], [1]]


def test_a_rank_that_has_joined_counts_as_an_empty_batch():
    layer, batch = hvd.SyncBatchNorm(3).double(), batches(0, (4,))[0]
    layer(batch)
    if hvd.rank() == 0:
        output = layer(batch)
        output.sum().backward()
        assert_close(output, nn.BatchNorm1d(3).double()(batch))
    hvd.join()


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
