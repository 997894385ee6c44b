"""Clipping, GradScaler and whatever else touches `.grad` between backward and step."""

import contextlib
import copy
import math
import pickle
import time
import warnings

import pytest
import torch
from marks import since
from sample_models import (
    OPTIMIZERS,
    assert_close,
    assert_same_weights,
    combined_gradients,
    combined_loss,
    distributed,
    gradients_of,
    loss_on,
    make_model,
    own_loss,
    plain,
)
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")


def let_rank_0_go_first():
    """So that it would meet its own gradients, if it did not wait for the others'."""
    time.sleep(0.02 * hvd.rank())


def test_the_plain_loop_clips_the_average_even_of_parameters_that_this_rank_did_not_use():
    def clip_and_step(heads, optimizer, loss):
        loss.backward()
        norm = nn.utils.clip_grad_norm_(heads.parameters(), 0.01)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            optimizer.step()
        return norm

    ranks = range(hvd.size())
    heads, reference = (nn.ModuleList(map(make_model, ranks)) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(OPTIMIZERS["SGD"](heads.parameters()))
    let_rank_0_go_first()
    norm = clip_and_step(heads, optimizer, own_loss(heads[hvd.rank()], 0))
    loss = sum(loss_on(reference[rank], 0, [rank]) for rank in ranks) / hvd.size()
    assert_close(norm, clip_and_step(reference, OPTIMIZERS["SGD"](reference.parameters()), loss))
    assert_same_weights(heads, reference)


def test_a_single_rank_may_look_at_the_gradients():
    model, optimizer = distributed(op=hvd.Sum)
    let_rank_0_go_first()
    (own_loss(model, 0) / hvd.size()).backward()
    if hvd.rank() == 0:
        assert_close(gradients_of(model), combined_gradients())
    hvd.barrier()
    optimizer.step()
    assert_close(gradients_of(model), combined_gradients())


def test_an_assigned_gradient_is_not_overwritten():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], lr=1), None, hvd.Compression.fp16)
    weight.sum().backward()
    weight.grad = torch.tensor([5.0])
    optimizer.step()
    assert weight.item() == -5


@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor])
def test_waiting_leaves_no_trace_on_parameters_or_their_copies(kind):
    weight = kind(torch.zeros(1)).requires_grad_()
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], lr=1))
    weight.sum().backward()
    assert isinstance(weight, kind)
    assert type(weight * 2) is torch.Tensor
    assert type(pickle.loads(pickle.dumps(weight))) is kind
    assert type(copy.deepcopy(weight)) is kind
    optimizer.step()
    assert type(weight) is kind


def test_a_backward_pass_inside_another_does_not_end_the_round():
    model, optimizer = distributed(op=hvd.Sum)
    peeks = []
    model[0].weight.register_hook(lambda _: peeks.append(model[3].weight.grad is not None))

    def checkpointed(inputs):
        return checkpoint(model[2:], model[:2](inputs), use_reentrant=True)

    (own_loss(checkpointed, 0) / hvd.size()).backward()
    optimizer.step()
    assert peeks == [True]
    assert_close(gradients_of(model), combined_gradients())


def train_with_scaler(model, optimizer, loss_of, overflows, loop):
    """Returns the scale after each step."""
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
    scales = []
    for step in range(6):
        optimizer.zero_grad()
        factor = math.inf if overflows and step == 3 else 1
        scaler.scale(loss_of(model, step) * factor).backward()
        if loop == "recipe":
            optimizer.synchronize()
        if loop != "unclipped":
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        with optimizer.skip_synchronize() if loop == "recipe" else contextlib.nullcontext():
            scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


@since(2, 4)
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("passes", [1, 4], ids=["whole", "short"])
@pytest.mark.parametrize("loop", ["recipe", "plain", "unclipped"])
def test_all_ranks_skip_the_step_in_which_one_overflows(loop, passes, fused):
    def make_optimizer(parameters):
        return optim.SGD(parameters, lr=0.1, momentum=0.9, fused=fused)

    def own_share(*batch):  # With Sum, a second reduction would show.
        return own_loss(*batch) / hvd.size()

    model, optimizer = distributed(make_optimizer, op=hvd.Sum, backward_passes_per_step=passes)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scales = train_with_scaler(model, optimizer, own_share, hvd.rank() == 1, loop)
    assert scales == [1024, 2048, 2048, 1024, 1024, 2048]
    reference, optimizer = plain(make_optimizer)
    train_with_scaler(reference, optimizer, combined_loss, True, loop.replace("recipe", "plain"))
    assert_same_weights(model, reference)


def test_a_parameter_prints_as_usual_while_its_gradient_is_on_its_way():
    model, optimizer = distributed()
    before = [repr(parameter) for parameter in model.parameters()]
    own_loss(model, 0).backward()
    assert [repr(parameter) for parameter in model.parameters()] == before
    optimizer.step()
