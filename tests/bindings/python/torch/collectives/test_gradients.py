"""Backward passes, against what autograd gives when one process computes every rank's output."""

import pytest
import torch
from registered_sets import registered
from sample_tensors import assert_same, sample

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")

SCALES = {"prescale_factor": -2, "postscale_factor": 0.25}
REDUCTIONS = {
    hvd.Average: torch.mean,
    hvd.Sum: torch.sum,
    hvd.Min: torch.amin,
    hvd.Max: torch.amax,
    hvd.Product: torch.prod,
}


def check(collective, reference, scale=lambda members: 1, rows=lambda rank: 5):
    """`reference` gives a member's output from all inputs. `scale` is Horovod's, on the adjoint."""

    def input_of(rank):
        return sample(rank, (rows(rank), 3), torch.float64).requires_grad_()

    def check_in(process_set):
        ranks = process_set.ranks
        inputs = list(map(input_of, ranks))
        outputs = [reference(inputs, position) for position in range(len(ranks))]
        incoming = [sample(10 + at, each.shape, torch.float64) for at, each in enumerate(outputs)]
        adjoints = torch.autograd.grad(outputs, inputs, incoming)

        own, tensor = ranks.index(hvd.rank()), input_of(hvd.rank())
        output, gradient = collective(tensor, process_set=process_set), incoming[own].clone()
        output.backward(gradient)
        torch.testing.assert_close(output, outputs[own])
        torch.testing.assert_close(tensor.grad, scale(len(ranks)) * adjoints[own])
        assert_same(gradient, incoming[own])

    check_in(hvd.global_process_set)
    with registered(range(1, hvd.size())) as (others,):
        if others.included():
            check_in(others)


def in_a_group(grouped):
    """Beside tensors whose outputs have no gradient, or get none."""

    def collective(tensor, **options):
        return grouped([torch.arange(4), tensor, tensor.float()[:2]], **options)[1]

    return collective


@pytest.mark.parametrize("op", REDUCTIONS)
def test_allreduce_gives_the_true_derivative_with_ties_and_zeros(op):
    for reduce in (hvd.allreduce, in_a_group(hvd.grouped_allreduce)):
        check(
            lambda tensor, reduce=reduce, **where: reduce(tensor, op=op, **SCALES, **where),
            lambda inputs, _: 0.25 * REDUCTIONS[op](-2 * torch.stack(inputs), 0),
        )


def test_allgather_gives_the_adjoint_over_the_size():
    for gather in (hvd.allgather, in_a_group(hvd.grouped_allgather)):
        check(gather, lambda inputs, _: torch.cat(inputs), lambda n: 1 / n, lambda rank: 2 * rank)


def test_broadcast_gives_the_adjoint_over_the_size():
    check(
        lambda tensor, **where: hvd.broadcast(tensor, hvd.size() - 1, **where),
        lambda inputs, _: torch.stack(inputs)[-1],
        lambda members: 1 / members,
    )


def test_alltoall_gives_the_adjoint():
    check(
        hvd.alltoall,
        lambda inputs, own: torch.cat([each.chunk(len(inputs))[own] for each in inputs]),
        rows=lambda rank: 6 * (rank + 1),
    )


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_reducescatter_gives_the_adjoint_times_the_size(op):
    def reference(inputs, own):
        return -0.5 * REDUCTIONS[op](torch.stack(inputs), 0).tensor_split(len(inputs))[own]

    for scatter in (hvd.reducescatter, in_a_group(hvd.grouped_reducescatter)):
        check(
            lambda tensor, scatter=scatter, **where: scatter(tensor, op=op, **SCALES, **where),
            reference,
            lambda members: members,
        )


def test_the_expanded_gradient_of_a_sum_passes_through_compression():
    tensor = torch.ones(2, 3, requires_grad=True)
    hvd.allreduce(tensor, compression=hvd.Compression.fp16, op=hvd.Sum).sum().backward()
    assert_same(tensor.grad, torch.full((2, 3), float(hvd.size())))


def test_a_sum_has_a_second_derivative():
    tensor = torch.ones((), requires_grad=True)
    loss = hvd.allreduce(tensor, op=hvd.Sum) ** 2
    (first,) = torch.autograd.grad(loss, tensor, create_graph=True)
    (second,) = torch.autograd.grad(first, tensor)
    assert (first.item(), second.item()) == (2 * hvd.size() ** 2, 2 * hvd.size() ** 2)


def test_asynchronous_and_in_place_forms_bypass_autograd():
    leaf = torch.ones(hvd.size(), requires_grad=True)
    results = [
        hvd.synchronize(hvd.allreduce_async(leaf)),
        hvd.synchronize(hvd.allgather_async(leaf)),
        hvd.synchronize(hvd.broadcast_async(leaf, 0)),
        hvd.synchronize(hvd.reducescatter_async(leaf)),
        *hvd.synchronize(hvd.alltoall_async(leaf)),
        *hvd.synchronize(hvd.grouped_allreduce_async([leaf])),
        *hvd.grouped_allreduce_([leaf]),
        hvd.broadcast_(leaf, 0),
    ]
    assert [result.grad_fn for result in results] == [None] * 9
