"""DistributedOptimizer with op=Adasum."""

import math

import pytest
import torch
from marks import on_two_ranks, since
from sample_models import OPTIMIZERS, assert_close, distributed, loss_on, own_loss, plain, train

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")


def adasum(a, b):
    overlap = (a * b).sum()
    return (1 - overlap / (2 * a.square().sum())) * a + (1 - overlap / (2 * b.square().sum())) * b


def trained_by_two_replicas(kind, steps):
    replicas = [plain(OPTIMIZERS[kind]) for _ in range(2)]
    first, second = (model.state_dict() for model, _ in replicas)
    for step in steps:
        starts = {name: weight.clone() for name, weight in first.items()}
        for rank, replica in enumerate(replicas):
            train(*replica, lambda *batch, rank=rank: loss_on(*batch, [rank]), [step])
        for name, start in starts.items():
            first[name].copy_(start + adasum(first[name] - start, second[name] - start))
            second[name].copy_(first[name])
    return first


@on_two_ranks
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_changes_of_the_weights_are_combined(kind):
    model, optimizer = distributed(OPTIMIZERS[kind], op=hvd.Adasum, groups=2, sparse_as_dense=True)
    train(model, optimizer, own_loss)
    assert_close(model.state_dict(), trained_by_two_replicas(kind, range(5)))


@on_two_ranks
def test_a_closure_and_compression():
    model, optimizer = distributed(op=hvd.Adasum, compression=hvd.Compression.fp16)
    optimizer.step(lambda: own_loss(model, 0).backward())
    expected = trained_by_two_replicas("momentum", [0])
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=1e-4)


@on_two_ranks
def test_gradients_start_as_zeros_and_stay_local():
    model, optimizer = distributed(op=hvd.Adasum)
    assert not any(parameter.grad.any() for parameter in model.parameters())
    reference, _ = plain()
    for each in (model, reference):
        own_loss(each, 0).backward()
    optimizer.synchronize()
    assert_close(model[0].weight.grad, reference[0].weight.grad)
    with pytest.raises(AssertionError, match="skip_synchronize"), optimizer.skip_synchronize():
        pass


@since(2, 4)
@on_two_ranks
def test_both_ranks_skip_the_step_in_which_one_overflows():
    model, optimizer = distributed(op=hvd.Adasum)
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for step in range(3):
        optimizer.zero_grad()
        factor = math.inf if (step, hvd.rank()) == (1, 1) else 1
        scaler.scale(own_loss(model, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    assert_close(model.state_dict(), trained_by_two_replicas("momentum", [0, 2]))


def test_other_sets_and_sizes_are_refused_when_wrapping():
    process_set = hvd.add_process_set([0])
    with pytest.raises(NotImplementedError, match="global process set"):
        distributed(op=hvd.Adasum, process_set=process_set)
    hvd.remove_process_set(process_set)
    if hvd.size() == 3:
        with pytest.raises(NotImplementedError, match="power of 2"):
            distributed(op=hvd.Adasum)
