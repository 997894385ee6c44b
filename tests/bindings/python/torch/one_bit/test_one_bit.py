"""Training with 1-bit Adam and 1-bit LAMB."""

import copy
import math

import numpy as np
import one_bit_reference as reference
import pytest
import torch
from marks import since
from one_bit_training import (
    assert_equal,
    assert_same_on_all_ranks,
    draw,
    flatten,
    gradients_at,
    new_parameters,
    train,
)
from registered_sets import registered
from torch import nn

import horovod.torch as hvd
from horovod import _native

REFERENCES = {"OneBitAdam": reference.Adam, "OneBitLamb": reference.Lamb}
each_optimizer = pytest.mark.parametrize("name", REFERENCES)


def follow_reference(name, ranks, process_set=hvd.global_process_set, **options):
    """Two groups and a scheduler. Some parameters are unused on some ranks, or for a while."""
    parameters = new_parameters()
    groups = [{"params": parameters[:2]}, {"params": parameters[2:], "lr": 0.03}]
    optimizer = getattr(hvd, name)(groups, 0.01, warmup_steps=3, process_set=process_set, **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    twins = [REFERENCES[name](each.detach(), len(ranks), 3, **options) for each in parameters]
    for step in range(9):
        gradients = {rank: gradients_at(step, rank) for rank in ranks}
        for index, (parameter, twin) in enumerate(zip(parameters, twins)):
            users = {(1, 0): [], (1, 1): [], (2, 6): [], (0, 5): ranks[:1]}.get(
                (index, step), ranks
            )
            parameter.grad = gradients[hvd.rank()][index] if hvd.rank() in users else None
            if users:
                each = [gradients[rank][index].numpy() * (rank in users) for rank in ranks]
                twin.step(each, (0.01 if index < 2 else 0.03) * 0.9**step)
        optimizer.step()
        scheduler.step()
        expected = np.concatenate([twin.x for twin in twins])
        np.testing.assert_allclose(flatten(parameters), expected, atol=1e-5, err_msg=f"step {step}")
    return parameters


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("OneBitAdam", {"weight_decay": 0.1}),
        ("OneBitAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "eps": 0.01}),
        ("OneBitLamb", {"weight_decay": 0.1, "betas": (0.8, 0.85), "ratio_bounds": (0.8, 1.3)}),
    ],
)
def test_ranks_on_different_processors_follow_the_papers_in_unison(on_every_layout, name, options):
    try:
        _native.one_bit_use_instruction_set(2 * hvd.rank() % 5)
        assert_same_on_all_ranks(follow_reference(name, list(range(hvd.size())), **options))
    finally:
        _native.one_bit_use_instruction_set(1000)


@each_optimizer
def test_the_members_of_a_set_train_together_and_others_alone(on_two_hosts, name):
    with registered([1, 3], [2]) as (pair, single):
        if hvd.rank() in pair.ranks:
            follow_reference(name, pair.ranks, pair)
        else:
            follow_reference(name, [hvd.rank()], single)


@pytest.mark.parametrize("plain", [torch.optim.Adam, torch.optim.AdamW])
def test_the_warm_up_is_pytorchs_adam_on_the_mean_gradient(on_two_ranks, plain):
    options = {"weight_decay": 0.1, "decoupled_weight_decay": plain is torch.optim.AdamW}
    weights = train(hvd.OneBitAdam(new_parameters(), 0.01, warmup_steps=5, **options), range(5))
    parameters = new_parameters()
    optimizer = plain(parameters, 0.01, weight_decay=0.1)
    for step in range(5):
        for parameter, *both in zip(parameters, gradients_at(step, 0), gradients_at(step, 1)):
            parameter.grad = sum(both) / 2
        optimizer.step()
    torch.testing.assert_close(weights, flatten(parameters))


@each_optimizer
def test_rows_unseen_in_the_warm_up_learn_later_and_dead_ones_stay_near(on_two_ranks, name):
    start, target = draw(0, [(30, 40)] * 2)
    table = nn.Embedding.from_pretrained(start.clone(), freeze=False, sparse=True)
    optimizer = getattr(hvd, name)(table.parameters(), 0.02, warmup_steps=5)

    def closure():
        rows = torch.arange(hvd.rank(), 10 if step < 5 else 20, 2)
        optimizer.zero_grad()
        loss = (table(rows) - target[rows]).square().sum()
        loss.backward()
        return loss

    for step in range(300):
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / 300)
        assert optimizer.step(closure).isfinite()
    assert (table.weight - target)[:20].abs().mean() < 0.1
    # Their variance is 0, so a sign divided by its root would be a step of millions.
    assert (table.weight - start)[20:].abs().max() < 1
    assert_same_on_all_ranks(table.parameters())


@each_optimizer
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("steps", [1, 4], ids=["warming up", "compressing"])
def test_a_bad_gradient_on_one_rank_changes_nothing_on_any(on_two_ranks, name, bad, steps):
    parameters = new_parameters()
    optimizer = getattr(hvd, name)(parameters, warmup_steps=2)
    weights, state = train(optimizer, range(steps)), copy.deepcopy(optimizer.state_dict())
    if hvd.rank() == 1:
        parameters[1].grad[7] = bad
    with pytest.warns(RuntimeWarning, match=f"on {('another', 'this')[hvd.rank()]} rank"):
        optimizer.step()
    assert torch.equal(flatten(parameters), weights)
    assert_equal(optimizer.state_dict(), state)


@since(2, 3)
@pytest.mark.parametrize("clips", [False, True])
def test_a_grad_scaler_skips_and_backs_off_on_all_ranks(on_two_ranks, clips):
    parameters, scaler = new_parameters(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    optimizer = hvd.OneBitAdam(parameters, warmup_steps=2)
    for step in range(6):
        optimizer.zero_grad()
        loss = sum((a * b).sum() for a, b in zip(parameters, gradients_at(step, hvd.rank())))
        scaler.scale(loss * (math.inf if (step, hvd.rank()) in ((1, 0), (4, 1)) else 1)).backward()
        if clips:
            optimizer.synchronize()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(parameters, 1e6)
        with optimizer.skip_synchronize():
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 256
    expected = train(hvd.OneBitAdam(new_parameters(), warmup_steps=2), [0, 2, 3, 5])
    assert torch.equal(flatten(parameters), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["OneBitAdam", "OneBitLamb"])
def test_weights_of_any_strides_and_type_are_the_rounded_float32_ones(on_two_ranks, name, dtype):
    parameters = [nn.Parameter(each.to(dtype)) for each in draw(0)]
    twins = [nn.Parameter(each.detach().float().clone()) for each in parameters]
    if hvd.rank() == 1:
        parameters[0] = nn.Parameter(parameters[0].detach().t().contiguous().t())
    optimizers = [
        getattr(hvd, name)(each, 1e-3, weight_decay=0.5, warmup_steps=4)
        for each in (parameters, twins)
    ]
    for step in range(9):
        for parameter, twin, gradient in zip(parameters, twins, gradients_at(step, hvd.rank())):
            parameter.grad, twin.grad = gradient.to(dtype), gradient.to(dtype).float()
        for optimizer in optimizers:
            optimizer.step()
        if step in (1, 6):  # What the script writes counts, and costs no other element its bits.
            parameters[1].data[:9] = twins[1].data[:9] = step + 0.5
    assert torch.equal(flatten(parameters), flatten(twins).to(dtype))


def test_parameters_that_share_memory_add_their_steps_or_are_refused(on_two_ranks):
    def train_views(kind, dtype, **options):
        memory = torch.ones(6, dtype=dtype)
        views = [nn.Parameter(memory[:4]), nn.Parameter(memory[2:])]
        views[0].grad, views[1].grad = (each.to(dtype) for each in draw(1, [4, 4]))
        optimizer = kind(views, 0.1, **options)
        for _ in range(3):
            optimizer.step()
        return memory

    actual = train_views(hvd.OneBitAdam, torch.float32, warmup_steps=9)
    torch.testing.assert_close(actual, train_views(torch.optim.Adam, torch.float32))
    with pytest.raises(ValueError, match=r"shape \[4] shares memory"):
        train_views(hvd.OneBitAdam, torch.bfloat16, warmup_steps=9)


def test_frozen_and_empty_parameters_stay_and_added_ones_warm_up(on_two_ranks):
    frozen, empty, late = torch.ones(3), nn.Parameter(torch.ones(0)), nn.Parameter(torch.ones(9))
    optimizer = hvd.OneBitAdam([*new_parameters(), frozen, empty], weight_decay=1, warmup_steps=1)
    empty.grad = torch.ones(0)
    train(optimizer, range(3))
    optimizer.add_param_group({"params": [late], "lr": 0.25, "weight_decay": 0})
    late.grad = torch.arange(1.0, 10)
    train(optimizer, [3])
    assert frozen.tolist() == [1, 1, 1]
    torch.testing.assert_close(late.detach(), torch.full([9], 0.75))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("OneBitAdam", {"lr": -1}),
        ("OneBitAdam", {"lr": "fast"}),
        ("OneBitAdam", {"eps": 0}),
        ("OneBitAdam", {"betas": (0.9, 1)}),
        ("OneBitAdam", {"weight_decay": math.nan}),
        ("OneBitAdam", {"warmup_steps": 0}),
        ("OneBitLamb", {"warmup_steps": 2.5}),
        ("OneBitLamb", {"trust_bounds": (2, 1)}),
        ("OneBitLamb", {"ratio_change": 1}),
    ],
)
def test_a_bad_option_is_named(name, options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        getattr(hvd, name)(new_parameters(), **{"warmup_steps": 1, **options})


def test_double_precision_and_a_second_wrapper_are_refused():
    optimizer = hvd.OneBitAdam(new_parameters(), warmup_steps=1)
    with pytest.raises(ValueError, match=r"not one of torch\.float64"):
        optimizer.add_param_group({"params": nn.Linear(1, 1).double().parameters()})
    assert len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match=r"(?i)already"):
        hvd.DistributedOptimizer(optimizer)


def test_a_rank_that_has_joined_makes_a_compressed_step_an_error(on_two_ranks):
    optimizer = hvd.OneBitAdam(new_parameters(), warmup_steps=1)
    train(optimizer, range(2))
    if hvd.rank() == 0:
        with pytest.raises(hvd.HorovodInternalError, match=r"(?i)join"):
            train(optimizer, [2])
    hvd.join()
