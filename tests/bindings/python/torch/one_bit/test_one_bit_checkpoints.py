"""Saving, loading and broadcasting the state of the 1-bit optimizers."""

import copy
import io
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from one_bit_reference import BLOCK
from one_bit_training import (
    assert_equal,
    assert_same_on_all_ranks,
    flatten,
    new_parameters,
    train,
)
from registered_sets import registered
from torch import nn

import horovod.torch as hvd

each_optimizer = pytest.mark.parametrize("name", ["OneBitAdam", "OneBitLamb"])


def new_optimizer(name="OneBitAdam", like=None, **options):
    parameters = copy.deepcopy(like.param_groups[0]["params"]) if like else new_parameters()
    return getattr(hvd, name)(parameters, **{"lr": 0.01, "warmup_steps": 2, **options})


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    knows_floats = torch.__version__ >= "2.1"
    return torch.load(io.BytesIO(file.getvalue()), weights_only=knows_floats)


def own_errors(optimizer):
    shares = optimizer.state_dict()["one_bit"]["errors"].values()
    tensors = [each for share in shares for pair in share.values() for each in pair.values()]
    return flatten([torch.zeros(0), *tensors])


def owed_to_first_parameter(state):
    """Reads the format as the manual describes it."""
    members, shares = state["one_bit"]["members"], state["one_bit"]["errors"]
    owed = np.mean([share[0]["worker"].numpy() for share in shares.values()], axis=0)
    for position, share in shares.items():
        owed[np.arange(len(owed)) // BLOCK % members == position] += share[0]["server"].numpy()
    return owed


@each_optimizer
@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize("way", ["root loads", "all load", "each its own", "own, and broadcast"])
def test_a_resume_at_the_same_size_is_exact(on_two_hosts, name, steps, way):
    first = new_optimizer(name)
    train(first, range(steps))
    if "own" in way:
        state = through_a_file(first.state_dict())
    else:
        first.consolidate_state_dict(to=2)
        state = hvd.broadcast_object(first.state_dict() if hvd.rank() == 2 else None, 2)
    second = new_optimizer(name, like=first, lr=5, warmup_steps=99)
    if way != "root loads" or hvd.rank() == 1:
        second.load_state_dict(through_a_file(state))
    if way in ("root loads", "own, and broadcast"):
        hvd.broadcast_optimizer_state(second, root_rank=1)
    assert torch.equal(train(second, range(steps, 8)), train(first, range(steps, 8)))
    assert_equal(second.state_dict(), first.state_dict())


@pytest.mark.parametrize("steps", [1, 4])
def test_master_copies_are_saved_loaded_and_broadcast(on_two_ranks, steps):
    parameters = [nn.Parameter(each.detach().bfloat16()) for each in new_parameters()]
    first = hvd.OneBitAdam(parameters, 1e-3, warmup_steps=2)
    train(first, range(steps))
    first.consolidate_state_dict()
    second = new_optimizer(like=first)
    if hvd.rank() == 0:
        second.load_state_dict(through_a_file(first.state_dict()))
    hvd.broadcast_optimizer_state(second, root_rank=0)
    assert torch.equal(train(second, range(steps, 9)), train(first, range(steps, 9)))


@each_optimizer
def test_a_state_dict_from_before_master_copies_loads_whole(on_two_ranks, name):
    """Two ranks wrote it after four steps. The last parameter is still in its warm-up."""
    stored = torch.load(Path(__file__).with_name("one_bit_state_dicts_1.pt"))[name]
    parameters = list(map(nn.Parameter, stored["weights"]))
    optimizer = getattr(hvd, name)(parameters, warmup_steps=99)
    optimizer.load_state_dict(stored["state_dict"])
    assert_equal(optimizer.state_dict(), stored["state_dict"])
    for each in parameters:
        each.grad = (((torch.arange(len(each)) * 7 + hvd.rank()) % 11 - 4.5) / 4).to(each.dtype)
    optimizer.step()
    # The last bit of a step depends on the machine that computes it.
    expected = flatten(stored["weights after the next step"])
    torch.testing.assert_close(flatten(parameters), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("loads_everywhere", [False, True])
def test_one_ranks_errors_go_to_no_other_rank(on_two_ranks, loads_everywhere):
    optimizer = new_optimizer()
    train(optimizer, range(4))
    saved = own_errors(optimizer)
    state = hvd.broadcast_object(through_a_file(optimizer.state_dict()))
    train(optimizer, range(4, 6))
    if loads_everywhere or hvd.rank() == 0:
        optimizer.load_state_dict(state)
    if not loads_everywhere:
        hvd.broadcast_optimizer_state(optimizer, 0)
    optimizer.consolidate_state_dict(to=0)
    if hvd.rank() == 0:
        own, others = own_errors(optimizer).tensor_split([len(saved)])
        assert saved.any()
        assert torch.equal(own, saved)
        assert len(others) > 0
        assert not others.any()
    assert_same_on_all_ranks([train(optimizer, range(6, 8))])


@pytest.mark.parametrize(("before", "after"), [([0, 1, 2], None), (None, [0, 2, 3]), ([0], None)])
def test_a_resume_at_another_size_keeps_what_the_weights_are_owed(on_two_hosts, before, after):
    with registered(before or after) as (subset,):
        old, new = (subset if each else hvd.global_process_set for each in (before, after))
        first, second = new_optimizer(process_set=old), new_optimizer(process_set=new)
        train(first, range(5))
        first.consolidate_state_dict()
        if hvd.rank() == 0:
            second.load_state_dict(through_a_file(first.state_dict()))
        hvd.broadcast_optimizer_state(second, 0)
        second.consolidate_state_dict()
        if hvd.rank() == 0:
            assert second.state_dict()["one_bit"]["members"] == new.size()
            expected = owed_to_first_parameter(first.state_dict())
            assert np.abs(expected).mean() > 0.01
            actual = owed_to_first_parameter(second.state_dict())
            np.testing.assert_allclose(actual, expected, atol=1e-6)
        weights = hvd.allgather(train(second, range(5, 7))[None])
        assert all(torch.equal(weights[rank], weights[0]) for rank in new.ranks)


def test_a_rank_that_resumes_alone_pays_the_servers_errors_too(on_two_ranks):
    first = new_optimizer()
    train(first, range(5))
    first.consolidate_state_dict()
    saved = hvd.broadcast_object(through_a_file(first.state_dict()))
    with registered([0]) as (single,):
        second = new_optimizer(like=first, process_set=single)
        second.load_state_dict(saved)
        # Without new momentum, all that is sent from now on is old debt.
        second.param_groups[0]["betas"] = 0.0, 0.999
        parameter = second.param_groups[0]["params"][0]
        parameter.grad, before = torch.zeros_like(parameter), flatten([parameter])
        for _ in range(300):
            second.step()
    paid = (before - flatten([parameter])).numpy() / 0.01
    assert np.abs(paid - owed_to_first_parameter(saved)).mean() < 0.005


def test_a_forgotten_broadcast_is_an_error_on_all_ranks(on_two_ranks):
    first, second = new_optimizer(), new_optimizer()
    train(first, range(3))
    if hvd.rank() == 0:
        second.load_state_dict(first.state_dict())
    with pytest.raises(hvd.HorovodInternalError, match="broadcast_optimizer_state"):
        train(second, [3])
    with pytest.raises(ValueError, match="to=2 is none of the ranks"):
        first.consolidate_state_dict(to=2)


@each_optimizer
def test_a_commit_and_a_copy_hold_each_ranks_errors(on_two_ranks, name):
    optimizer = new_optimizer(name)
    state = hvd.elastic.TorchState(nn.ParameterList(optimizer.param_groups[0]["params"]), optimizer)
    train(optimizer, range(4))
    state.save()
    twin = copy.deepcopy(optimizer)
    expected = train(optimizer, range(4, 7))
    state.restore()
    state.sync()
    assert torch.equal(train(optimizer, range(4, 7)), expected)
    assert torch.equal(train(twin, range(4, 7)), expected)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["one_bit"], None, "no 1-bit optimizer wrote it"),
        (["one_bit", "version"], 2, "version 2, not 1"),
        (["one_bit", "algorithm"], "OneBitLamb", "written by OneBitLamb"),
        (["one_bit", "members"], 0, "of 0 ranks"),
        (["one_bit", "errors", 7], {}, "unknown entry 7"),
        (["one_bit", "errors", 0], {}, "disagree on the parameters"),
        (["one_bit", "errors", 0, 1, "server"], torch.zeros(2), r"'server' of .* shape \[2\]"),
        (["one_bit", "errors", 0, 2, "worker"], torch.full([5], math.nan), "not finite"),
        (["state", 2, "momentum"], torch.zeros(5).half(), "is torch.float16"),
        (["state", 3, "step"], None, "parameter 3 has no int 'step'"),
        (["param_groups"], [], r"sizes \[\], not \[4\]"),
        (["param_groups", 0, "betas"], None, "betas must be"),
    ],
)
def test_a_foreign_or_damaged_state_changes_nothing(on_two_ranks, path, value, message):
    optimizer = new_optimizer()
    train(optimizer, range(3))
    optimizer.consolidate_state_dict()
    holder = damaged = hvd.broadcast_object(through_a_file(optimizer.state_dict()))
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    optimizer.param_groups[0]["lr"] = 0.5
    train(optimizer, [3])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=f"OneBitAdam cannot load this state dict: .*{message}"):
        optimizer.load_state_dict(damaged)
    assert_equal(optimizer.state_dict(), before)
