"""DistributedOptimizer, beside plain PyTorch in one process on the combined batches."""

import random
import time
import warnings
from unittest import mock

import pytest
import torch
from launcher_harness import eventually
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
    train,
    trained_in_one_process,
)
from sample_tensors import assert_same
from torch import nn, optim

import horovod.torch as hvd
from horovod import _native

pytestmark = pytest.mark.usefixtures("on_every_rank")


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_ranks_end_with_the_weights_of_one_process_on_the_combined_batches(kind):
    model = make_model(seed=hvd.rank())
    optimizer = OPTIMIZERS[kind](model.parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    train(model, optimizer, own_loss)

    assert_same_weights(model, trained_in_one_process(make_optimizer=OPTIMIZERS[kind]))
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    assert hvd.allgather_object(weights) == [weights] * hvd.size()


def test_a_large_last_layer_is_reduced_before_backward_reaches_the_first():
    first, last = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2**16))
    optimizer = hvd.DistributedOptimizer(optim.SGD([first, last], lr=1), op=hvd.Sum)
    expected = torch.full_like(last, sum(range(hvd.size() + 1)))
    was_reduced = []

    def hold_backward(_gradient):
        was_reduced.append(eventually(lambda: torch.equal(last.grad, expected)))

    (2 * first * last).sum().backward()  # The first step shows the order of the gradients.
    optimizer.zero_grad(set_to_none=True)
    hidden = first * (hvd.rank() + 1)
    hidden.register_hook(hold_backward)
    (hidden * last).sum().backward()
    optimizer.step()
    assert was_reduced == [True]


def test_gradients_are_final_as_backward_ends_so_ranks_may_step_at_different_times():
    model, optimizer = distributed()
    own_loss(model, 0).backward()
    if hvd.rank() == 0:
        optimizer.synchronize()
    hvd.barrier()
    assert_close(gradients_of(model), combined_gradients())
    optimizer.zero_grad()


def test_parameters_need_no_names():
    model, optimizer = plain()
    train(model, hvd.DistributedOptimizer(optimizer), own_loss)
    assert_same_weights(model, trained_in_one_process())


@pytest.mark.parametrize("ranks", [range(3), [0], [1]], ids=["all", "first", "second"])
def test_channels_last_weights_on_any_ranks(ranks):
    # Its kernel has three equal sides, so only the memory format tells the ranks' gradients apart.
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten(), nn.Linear(18, 2)).double()

    model, reference = make(), make()
    if hvd.rank() in ranks:
        model.to(memory_format=torch.channels_last)
    train(model, hvd.DistributedOptimizer(optim.SGD(model.parameters(), 0.1)), own_loss)
    train(reference, optim.SGD(reference.parameters(), 0.1), combined_loss)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.channels_last_3d], ids=str)
def test_a_channels_last_gradient_is_reduced_where_it_lies(layout):
    shape = (2, 3, 4, 5, 6)[: 4 if layout is torch.channels_last else 5]
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    weight = nn.Parameter(torch.zeros(shape).contiguous(memory_format=layout))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1), op=hvd.Sum)
    weight.grad = values.contiguous(memory_format=layout).view(shape)
    with torch.autograd.profiler.profile() as profile:
        optimizer.synchronize()
    assert "aten::copy_" not in [event.name for event in profile.function_events]
    torch.testing.assert_close(weight.grad, hvd.size() * values)


def test_sum_adds_the_gradients():
    model, optimizer = distributed(op=hvd.Sum)
    train(model, optimizer, own_loss)
    reference = trained_in_one_process(lambda *batch: hvd.size() * combined_loss(*batch))
    assert_same_weights(model, reference)


def test_predividing_keeps_the_average():
    model, optimizer = distributed(gradient_predivide_factor=4.0)
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())


@pytest.mark.parametrize(("kind", "dtype"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_compression_gives_the_average_at_lower_precision(kind, dtype):
    model, optimizer = distributed(compression=getattr(hvd.Compression, kind))
    own_loss(model, 0).backward()
    optimizer.synchronize()
    error = torch.finfo(dtype).eps
    torch.testing.assert_close(gradients_of(model), combined_gradients(), rtol=0, atol=error)
    for gradient in gradients_of(model).values():
        assert torch.equal(gradient, gradient.to(dtype).double())


def test_any_object_with_the_two_methods_compresses():
    class Flattener:
        def compress(self, tensor):
            return -tensor.flatten(), tensor.shape

        def decompress(self, tensor, shape):
            return -tensor.reshape(shape)

    model, optimizer = distributed(compression=Flattener())
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())


def test_predividing_keeps_a_sum_from_overflowing():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(
        optim.SGD([weight], lr=1), gradient_predivide_factor=4.0, groups=1
    )
    (weight * 3e38).sum().backward()
    optimizer.step()
    assert weight.item() == pytest.approx(-3e38)


def test_zero_grad_discards_gradients_that_are_being_reduced():
    model, optimizer = distributed()
    own_loss(model, 9).backward()
    optimizer.zero_grad(set_to_none=False)
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())


def test_clipping_after_synchronize_sees_the_average():
    model, optimizer = distributed()
    own_loss(model, 0).backward()
    optimizer.synchronize()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with warnings.catch_warnings(), optimizer.skip_synchronize():
        warnings.simplefilter("error")
        optimizer.step()

    reference, reference_optimizer = plain()
    combined_loss(reference, 0).backward()
    nn.utils.clip_grad_norm_(reference.parameters(), 0.01)
    reference_optimizer.step()
    assert_same_weights(model, reference)


def test_step_after_synchronize_warns_and_does_not_reduce_again():
    model, optimizer = distributed(op=hvd.Sum)
    (own_loss(model, 0) / hvd.size()).backward()
    optimizer.synchronize()
    with pytest.warns(UserWarning, match="without optimizer.skip_synchronize"):
        optimizer.step()
    assert_close(gradients_of(model), combined_gradients())


@pytest.mark.parametrize("kind", ["SGD", "LBFGS"])
def test_the_gradients_of_a_closure_are_reduced(kind):
    def make_optimizer(parameters):
        if kind == "SGD":
            return optim.SGD(parameters, lr=0.1)
        return optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")

    def step_with_closure(model, optimizer, loss_of):
        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, 0)
            loss.backward()
            return loss

        optimizer.step(closure)
        return model

    model = step_with_closure(*distributed(make_optimizer), own_loss)
    assert_same_weights(model, step_with_closure(*plain(make_optimizer), combined_loss))


@pytest.mark.parametrize("groups", [None, 1, 5])
def test_ranks_may_use_different_parameters(groups):
    def make_heads():
        return nn.ModuleList(make_model(seed) for seed in range(hvd.size() + 1))

    def loss_of_all_heads(heads, step):
        return sum(loss_on(heads[rank], step, [rank]) for rank in range(hvd.size())) / hvd.size()

    model, reference = make_heads(), make_heads()
    optimizer = hvd.DistributedOptimizer(OPTIMIZERS["SGD"](model.parameters()), groups=groups)
    train(model, optimizer, lambda heads, step: own_loss(heads[hvd.rank()], step))
    train(reference, OPTIMIZERS["SGD"](reference.parameters()), loss_of_all_heads)
    assert_same_weights(model, reference)


def test_parameters_that_are_unfrozen_or_added_later_are_reduced():
    def train_in_stages(wrap, loss_of):
        model = make_model()
        model[0].requires_grad_(False)
        optimizer = wrap(optim.SGD([model[0].weight, *model[3].parameters()], lr=0.1))
        train(model, optimizer, loss_of)
        model[0].requires_grad_(True)
        optimizer.add_param_group({"params": [model[0].bias]})
        train(model, optimizer, loss_of)
        return model

    model = train_in_stages(hvd.DistributedOptimizer, own_loss)
    assert_same_weights(model, train_in_stages(lambda optimizer: optimizer, combined_loss))


def test_wrapping_keeps_the_class_and_the_state():
    model, optimizer = plain(OPTIMIZERS["AdamW"])
    train(model, optimizer, combined_loss, range(2))
    wrapped = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    assert isinstance(wrapped, optim.AdamW)
    assert type(wrapped).__name__ == "AdamW"
    assert wrapped.defaults["lr"] == 0.01
    train(model, wrapped, own_loss, range(2, 5))
    assert_same_weights(model, trained_in_one_process(make_optimizer=OPTIMIZERS["AdamW"]))


def test_a_scheduler_drives_the_wrapped_optimizer():
    def train_with_decay(model, optimizer, loss_of):
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.5)
        for step in range(3):
            train(model, optimizer, loss_of, [step])
            scheduler.step()
        return model

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = train_with_decay(*distributed(), own_loss)
    assert_same_weights(model, train_with_decay(*plain(), combined_loss))


def test_a_dropped_optimizer_makes_way_for_the_next():
    model, optimizer = distributed(OPTIMIZERS["SGD"])
    train(model, optimizer, own_loss, range(2))
    optimizer = OPTIMIZERS["SGD"](model.parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    train(model, optimizer, own_loss, range(2, 5))
    assert_same_weights(model, trained_in_one_process(make_optimizer=OPTIMIZERS["SGD"]))


def test_step_names_a_parameter_whose_shape_differs_between_ranks():
    layer = nn.Linear(2 + hvd.rank(), 1)
    optimizer = OPTIMIZERS["SGD"](layer.parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, layer.named_parameters(prefix="head"))
    layer(torch.ones(2 + hvd.rank())).backward()
    bias = layer.bias.item()
    with pytest.raises(hvd.HorovodInternalError, match=r"head\.weight"):
        optimizer.step()
    assert layer.bias.item() == bias


def test_bad_options_are_refused():
    model, optimizer = plain()
    named = list(model.named_parameters())
    for options, error, cause in (
        ({"named_parameters": model.parameters()}, ValueError, "sequence of tuples"),
        ({"named_parameters": named * 2}, ValueError, "must be unique"),
        ({"named_parameters": named[1:]}, ValueError, "were not named"),
        ({"backward_passes_per_step": 0}, ValueError, "at least 1"),
        ({"gradient_predivide_factor": 0}, ValueError, "not zero"),
        ({"gradient_predivide_factor": 2, "op": hvd.Sum}, ValueError, "only with op=hvd.Average"),
        ({"op": 17}, ValueError, "op must be"),
        ({"groups": 0}, ValueError, "positive integer"),
        ({"groups": -1}, ValueError, "positive integer"),
        ({"groups": [named[0][1]]}, ValueError, "list of parameters"),
        ({"groups": [["0.weight"]]}, ValueError, "only tensors"),
        ({"groups": [[named[0][1]], [named[0][1]]]}, ValueError, "listed twice"),
        ({"process_set": hvd.ProcessSet([0])}, ValueError, "has not been registered"),
    ):
        with pytest.raises(error, match=cause):
            hvd.DistributedOptimizer(optimizer, **options)
    with pytest.raises(ValueError, match="distributed already"):
        hvd.DistributedOptimizer(hvd.DistributedOptimizer(optimizer))


@pytest.mark.parametrize("has_placeholders", [False, True])
def test_a_parameter_that_no_rank_uses_does_not_decay(has_placeholders):
    used, unused, frozen = weights = [nn.Parameter(torch.ones(2)) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(optim.SGD(weights, lr=0.5, weight_decay=0.5))
    frozen.requires_grad_(False)
    if has_placeholders:
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    before = unused.grad
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        (0 * used).sum().backward()
        optimizer.step()
    assert unused.grad is before
    assert (before is not None) == has_placeholders
    assert [each.tolist() for each in weights] == [[0.75**2] * 2, [1, 1], [1, 1]]
    assert frozen.grad is None


def test_a_parameter_that_only_some_ranks_have_frozen_stays_the_same_on_all():
    weight, other = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight, other], lr=hvd.size()))
    weight.requires_grad_(hvd.rank() == 0)
    (3 * weight + other).sum().backward()
    optimizer.step()
    assert weight.item() == pytest.approx(-2)


def test_a_rank_without_backward_may_run_other_collectives_before_its_step():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], lr=hvd.size()))
    if hvd.rank() == 0:
        weight.sum().backward()
    hvd.barrier()
    optimizer.step()
    assert weight.item() == pytest.approx(-1)


@pytest.mark.parametrize("form", ["number", "too many", "lists", "deprecated"])
def test_groups_do_not_change_a_bit(form):
    model, optimizer = plain()
    groups = {"number": 3, "too many": 9, "lists": [[model[3].bias, model[0].weight], []]}
    if form == "deprecated":
        with pytest.warns(DeprecationWarning, match="num_groups"):
            optimizer = hvd.DistributedOptimizer(optimizer, num_groups=2)
    else:
        optimizer = hvd.DistributedOptimizer(optimizer, groups=groups[form])
    train(model, optimizer, own_loss)
    ungrouped, optimizer = distributed()
    train(ungrouped, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())
    assert_same(model.state_dict(), ungrouped.state_dict())


def test_only_the_members_of_a_process_set_share_gradients():
    members = list(range(1, hvd.size()))
    process_set = hvd.add_process_set(members)
    model, optimizer = distributed(process_set=process_set)
    train(model, optimizer, own_loss)
    hvd.remove_process_set(process_set)
    ranks = members if hvd.rank() in members else [0]
    assert_same_weights(model, trained_in_one_process(lambda *batch: loss_on(*batch, ranks)))


def test_ranks_that_have_joined_count_as_zeros():
    def loss_of_those_left(model, step):
        ranks = [rank for rank in range(hvd.size()) if step < 5 - 2 * rank]
        return loss_on(model, step, ranks) * len(ranks) / hvd.size()

    model, optimizer = distributed(OPTIMIZERS["SGD"])
    train(model, optimizer, own_loss, range(5 - 2 * hvd.rank()))
    hvd.broadcast_parameters(model.state_dict(), root_rank=hvd.join())
    train(model, optimizer, own_loss, [9])

    reference, optimizer = plain(OPTIMIZERS["SGD"])
    train(reference, optimizer, loss_of_those_left)
    train(reference, optimizer, combined_loss, [9])
    assert_same_weights(model, reference)


@pytest.mark.parametrize("cleared", ["optimizer", "module"])
def test_two_optimizers_whose_losses_reach_each_others_parameters(cleared):
    def train_adversaries(wrap, loss_of):
        model = make_model()
        players = [
            (model[at], wrap(OPTIMIZERS["momentum"](model[at].parameters()), model), sign)
            for at, sign in ((0, 1), (3, -1))
        ]
        for step in range(3):
            for module, optimizer, sign in players:
                (optimizer if cleared == "optimizer" else module).zero_grad()
                (sign * loss_of(model, step)).backward()
                optimizer.step()
        players[0][1].zero_grad()
        return model

    model = train_adversaries(
        lambda optimizer, model: hvd.DistributedOptimizer(optimizer, model.named_parameters()),
        own_loss,
    )
    assert_same_weights(model, train_adversaries(lambda optimizer, _: optimizer, combined_loss))


@pytest.mark.parametrize("reach", ["both", "one each", "one on rank 0"])
def test_two_optimizers_may_have_the_same_names(reach):
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    optimizers = [hvd.DistributedOptimizer(optim.SGD([each], 1), op=hvd.Sum) for each in weights]

    def used_by(rank):
        return {"both": [0, 1], "one each": [rank % 2], "one on rank 0": [0, 1][not rank :]}[reach]

    for _ in range(3):
        sum((1 + 9 * index) * weights[index] for index in used_by(hvd.rank())).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    users = [sum(index in used_by(rank) for rank in range(hvd.size())) for index in range(2)]
    assert [each.item() for each in weights] == [-3 * users[0], -30 * users[1]]


def test_ranks_that_each_reach_another_optimizer_finish_whatever_their_timing():
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(2)]
    optimizers = [hvd.DistributedOptimizer(optim.SGD([each], 1), op=hvd.Sum) for each in weights]
    draw, wait, steps = random.Random(hvd.rank()), _native.wait, 40

    def wait_late(handle):
        time.sleep(draw.choice([0, 0, 0.003]))
        return wait(handle)

    with mock.patch.object(_native, "wait", wait_late):
        for _ in range(steps):
            weights[hvd.rank() % 2].sum().backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    users = [len(range(index, hvd.size(), 2)) for index in range(2)]
    assert [each.item() for each in weights] == [-steps * each for each in users]


def test_two_optimizers_may_take_turns_with_the_same_parameters():
    def take_turns(wrap, loss_of):
        model = make_model()
        optimizers = [wrap(make(model.parameters())) for make in OPTIMIZERS.values()]
        for step in range(5):
            train(model, optimizers[step % 3], loss_of, [step])
        return model

    model = take_turns(hvd.DistributedOptimizer, own_loss)
    assert_same_weights(model, take_turns(lambda optimizer: optimizer, combined_loss))


def test_two_optimizers_do_not_sum_one_gradient_twice():
    weight = nn.Parameter(torch.zeros(1))
    first, second = (hvd.DistributedOptimizer(optim.SGD([weight], lr=1), op=hvd.Sum) for _ in "ab")
    weight.sum().backward()
    second.step()
    with pytest.raises(ValueError, match="summed twice"):
        first.step()
    assert weight.item() == -hvd.size()


def test_optimizers_with_different_numbers_of_parameters_are_an_error():
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(1 + hvd.rank())]
    optimizer = hvd.DistributedOptimizer(optim.SGD(weights, lr=1))
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched optimizers"):
        optimizer.step()


def test_gradients_that_autograd_has_put_in_one_memory_are_reduced_apart():
    def after_one_step(rank, wrap):
        weight, shift, extra = (nn.Parameter(torch.ones(3)) for _ in range(3))
        optimizer = wrap(optim.SGD([weight, shift, extra], lr=1))
        hidden = (weight * (rank + 1)).unsqueeze(0)
        # All but the first operand get views of the gradient that is on its way to `weight`.
        output = hidden + shift.unsqueeze(0) + (extra.unsqueeze(0) if rank == 0 else 0)
        if wrap is hvd.DistributedOptimizer:
            hidden.register_hook(lambda _: wait_for_earlier_reductions())
        output.square().sum().backward()
        optimizer.step()
        return torch.stack([weight, shift, extra]).detach()

    def wait_for_earlier_reductions():
        hvd.allreduce(torch.ones(1), name="later")

    alone = [after_one_step(rank, lambda optimizer: optimizer) for rank in range(hvd.size())]
    assert_close(after_one_step(hvd.rank(), hvd.DistributedOptimizer), torch.stack(alone).mean(0))
