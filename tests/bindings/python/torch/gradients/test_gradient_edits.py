"""Scripts that zero, edit or keep gradients, and ranks whose backward passes differ."""

import itertools
import threading
import warnings

import pytest
import torch
from marks import since
from sample_models import (
    OPTIMIZERS,
    assert_close,
    assert_same_weights,
    combined_loss,
    distributed,
    gradients_of,
    loss_on,
    make_model,
    own_loss,
    plain,
    sharded,
    train,
)
from torch import nn, optim
from torch.nn.utils import clip_grad_value_
from torch.utils.checkpoint import checkpoint

import horovod.torch as hvd


@pytest.fixture
def on_three_ranks(shared_job):
    return shared_job((3,), "shm")


pytestmark = pytest.mark.usefixtures("on_three_ranks")


def each_gradient(change):
    return lambda model: [change(each) for each in model.parameters() if each.grad is not None]


EDITS = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "value": lambda model: clip_grad_value_(model.parameters(), 0.01),
    "data": each_gradient(lambda each: each.grad.data.clamp_(-0.01, 0.01)),
    "numpy": each_gradient(lambda each: each.grad.numpy().clip(max=0.01, out=each.grad.numpy())),
    "assign": each_gradient(lambda each: setattr(each, "grad", each.grad.clamp(-0.01, 0.01))),
}
ZEROINGS = {
    "module": lambda model: model.zero_grad(set_to_none=True),
    "in place": lambda model: model.zero_grad(set_to_none=False),
    "by hand": lambda model: [setattr(each, "grad", None) for each in model.parameters()],
    "data": each_gradient(lambda each: each.grad.data.zero_()),
}


def own_share(op):
    return own_loss if op == hvd.Average else lambda *batch: own_loss(*batch) / hvd.size()


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("moment", ["short", "between", "last", "synchronized"])
def test_an_edit_is_right_once_gradients_are_reduced_and_refused_before(edit, moment):
    def run(model, optimizer, loss_of):
        for step, index in itertools.product(
            range(2), range(2 if moment in ("between", "last") else 1)
        ):
            loss_of(model, 2 * step + index).backward()
            if moment == "between" and index == 0:
                EDITS[edit](model)
            elif moment != "last" or index == 1:
                if moment == "synchronized" and hasattr(optimizer, "synchronize"):
                    optimizer.synchronize()
                if moment != "between":
                    EDITS[edit](model)
                optimizer.step()
                optimizer.zero_grad()
        return model

    model, optimizer = distributed(backward_passes_per_step=2)
    if moment in ("short", "between"):
        with pytest.raises(hvd.HorovodInternalError, match=r"gradient of '.*synchronize\(\)"):
            run(model, optimizer, own_loss)
        assert_same_weights(model, make_model())
    else:
        assert_same_weights(run(model, optimizer, own_loss), run(*plain(), combined_loss))


def test_an_early_edit_on_one_rank_is_refused_on_all():
    model, optimizer = distributed(backward_passes_per_step=2)
    own_loss(model, 0).backward()
    if hvd.rank() == 1:
        EDITS["data"](model)
    with pytest.raises(
        hvd.HorovodInternalError, match="gradient of" if hvd.rank() == 1 else "rank 1"
    ):
        optimizer.step()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum, hvd.Max])
def test_during_accumulation_a_gradient_is_the_ranks_own_sum(op):
    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(
        optim.SGD([weight], 1), None, backward_passes_per_step=3, op=op
    )
    for count in 1, 2, 3:
        (weight * hvd.rank()).sum().backward()
        assert count == 3 or weight.grad.item() == count * hvd.rank()
    optimizer.step()
    assert weight.item() == {hvd.Average: -3, hvd.Sum: -9, hvd.Max: -6}[op]


@pytest.mark.parametrize("zeroing", ZEROINGS)
@pytest.mark.parametrize("wrapper", ["one pass", "two passes", "sum", "stage 2"])
def test_any_way_of_zeroing_drops_a_pass(zeroing, wrapper):
    passes, op = 1 + (wrapper == "two passes"), hvd.Sum if wrapper == "sum" else hvd.Average

    def run(model, optimizer, loss_of):
        for step in range(3):
            loss_of(model, 9).backward()
            ZEROINGS["module" if (wrapper, zeroing) == ("stage 2", "data") else zeroing](model)
            for index in range(passes):
                loss_of(model, step + index).backward()
            optimizer.step()
            if step:  # Or the next pass adds to these gradients, before both are dropped.
                ZEROINGS[zeroing](model)
        return model

    make = OPTIMIZERS["momentum"]
    pair = (
        sharded(make, stage=2)
        if wrapper == "stage 2"
        else distributed(backward_passes_per_step=passes, op=op)
    )
    assert_same_weights(run(*pair, own_share(op)), run(*plain(), combined_loss))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_gradients_that_are_never_zeroed_add_up_as_in_one_process(op):
    def run(model, optimizer, loss_of):
        for step in range(3):
            loss_of(model, step).backward()
            optimizer.step()
        return model

    assert_same_weights(run(*distributed(op=op), own_share(op)), run(*plain(), combined_loss))


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("way", ["assign", "data"])
def test_gradients_that_the_script_writes_are_reduced(op, way):
    def run(model, optimizer, loss_of):
        for step in range(3):
            found = torch.autograd.grad(loss_of(model, step), list(model.parameters()))
            for parameter, gradient in zip(model.parameters(), found):
                if way == "data" and step > 0:
                    parameter.grad.data.copy_(gradient)
                else:
                    parameter.grad = gradient
            optimizer.step()
        return model

    assert_same_weights(run(*distributed(op=op), own_share(op)), run(*plain(), combined_loss))


def assign_gradients(model, loss):
    parameters = list(model.parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters)):
        parameter.grad = gradient


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
@pytest.mark.parametrize("edit", ["norm", "value"])
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_assigned_gradients_cannot_be_clipped_before_they_are_reduced(op, edit, stage):
    model, optimizer = sharded(stage=stage, op=op) if stage else distributed(op=op)
    assign_gradients(model, own_loss(model, 0))
    remedy = r"optimizer\.clip_grad_norm_" if stage == 2 else r"assigning it.*synchronize\(\)"
    with pytest.raises(RuntimeError, match=remedy):
        (EDITS[edit](model), optimizer.step())
    assert_same_weights(model, make_model())


@pytest.mark.parametrize("way", ["after synchronize", "no limit", *ZEROINGS, "replaced"])
def test_clipping_assigned_gradients_is_right_where_it_leaves_no_local_change(way):
    def run(model, optimizer, loss_of):
        for step in range(3):
            assign_gradients(model, loss_of(model, step))
            if way == "after synchronize" and hasattr(optimizer, "synchronize"):
                optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 1e9 if way == "no limit" else 0.01)
            if way in ZEROINGS:
                ZEROINGS[way](model)
                loss_of(model, step).backward()
            elif way == "replaced":
                assign_gradients(model, loss_of(model, step))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*skip_synchronize")
                optimizer.step()
        return model

    assert_same_weights(run(*distributed(), own_loss), run(*plain(), combined_loss))


@pytest.mark.parametrize("wrapper", ["distributed", "stage 2"])
@pytest.mark.parametrize("waits_first", [False, True])
def test_a_rank_without_backward_is_asked_inside_another_collective(wrapper, waits_first):
    """It then has the gradients in time to clip them. If it clips first, all ranks raise."""
    model, optimizer = (
        distributed() if wrapper == "distributed" else sharded(OPTIMIZERS["momentum"], stage=2)
    )
    reference, lone = plain()
    for step in range(3):
        ranks = [rank for rank in range(3) if rank != step]
        optimizer.zero_grad(set_to_none=True)
        if hvd.rank() in ranks:
            own_loss(model, step).backward()
        if waits_first:
            hvd.allreduce(torch.ones(1), name="loss")
        if wrapper == "stage 2":
            optimizer.clip_grad_norm_(0.01)
        else:
            EDITS["norm"](model)
        if wrapper == "distributed" and not waits_first:
            with pytest.raises(
                hvd.HorovodInternalError, match=rf"rank {step} has not.*synchronize"
            ):
                optimizer.step()
            continue
        optimizer.step()
        lone.zero_grad()
        (loss_on(reference, step, ranks) * 2 / 3).backward()
        EDITS["norm"](reference)
        lone.step()
    assert_same_weights(model, reference)


def test_a_wait_in_another_thread_is_not_taken_for_a_missing_backward():
    model, optimizer = distributed()
    waiter = threading.Thread(target=hvd.allreduce, args=[torch.ones(1)], kwargs={"name": "log"})
    if hvd.rank() == 0:
        waiter.start()
        waiter.join(0.2)
    own_loss(model, 0).backward()
    reference = make_model()
    combined_loss(reference, 0).backward()
    assert_close(gradients_of(model), gradients_of(reference))
    if hvd.rank() > 0:
        waiter.start()
    waiter.join()
    optimizer.step()


@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_ranks_may_run_different_numbers_of_passes_over_separate_heads(op):
    heads, reference = (nn.ModuleList(map(make_model, range(3))) for _ in range(2))
    optimizer = hvd.DistributedOptimizer(OPTIMIZERS["momentum"](heads.parameters()), op=op)

    def tasks_of(rank, step):
        return [(rank + step + index) % 3 for index in range(rank + 1)]

    def total(model, step):
        ranks = range(3)
        return sum(loss_on(model[t], step, [r]) for r in ranks for t in tasks_of(r, step)) / 3

    for step in range(5):
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        for task in tasks_of(hvd.rank(), step):
            own_share(op)(heads[task], step).backward()
        optimizer.step()
    train(reference, OPTIMIZERS["momentum"](reference.parameters()), total)
    assert_same_weights(heads, reference)


@since(2, 1)
@pytest.mark.parametrize("op", [hvd.Average, hvd.Sum])
def test_a_checkpointed_layer_may_be_shared_after_its_gradient_has_been_sent(op):
    def run(wrap, rows):
        torch.manual_seed(0)
        layer, inputs = nn.Linear(200, 200).double(), torch.randn(3, 200).double()[rows]
        optimizer = wrap(optim.SGD(layer.parameters(), 0.01))
        for uses in 1, 1, 3, 3, 2:
            optimizer.zero_grad(set_to_none=False)
            hidden = inputs.clone().requires_grad_()
            for _ in range(uses):
                hidden = checkpoint(layer, hidden, use_reentrant=True)
            (hidden.square().sum() * (1 if op == hvd.Sum else 1 / len(inputs))).backward()
            EDITS["value"](layer)
            optimizer.step()
        return layer

    model = run(lambda optimizer: hvd.DistributedOptimizer(optimizer, op=op), [hvd.rank()])
    assert_same_weights(model, run(lambda optimizer: optimizer, slice(None)))


@pytest.mark.parametrize("zeroing", ["optimizer", "module", "none"])
def test_a_pass_that_raises_must_be_dropped(zeroing):
    def fail(_):
        raise MemoryError

    def run(wrap, factor):
        first, last = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2**16))
        model, optimizer = nn.ParameterList([first, last]), wrap(optim.SGD([first, last], 1e-6))
        for step in range(3):
            (model if zeroing == "module" else optimizer).zero_grad(set_to_none=True)
            hidden = first * factor
            if step == 1:
                hidden.register_hook(fail)
            try:
                (hidden * last).sum().backward()
            except MemoryError:
                if zeroing != "none":
                    continue
            optimizer.step()
        return model

    if zeroing == "none":
        with pytest.raises(hvd.HorovodInternalError, match=r"ended with an exception.*zero_grad"):
            run(hvd.DistributedOptimizer, hvd.rank())
    else:
        expected = run(lambda optimizer: optimizer, 1).state_dict()
        torch.testing.assert_close(run(hvd.DistributedOptimizer, hvd.rank()).state_dict(), expected)


def test_a_parameter_that_is_unfrozen_just_before_backward_is_final_when_that_returns():
    model, reference = make_model().requires_grad_(False), make_model()
    _optimizer = hvd.DistributedOptimizer(optim.SGD(model.parameters(), 1))
    own_loss(model.requires_grad_(True), 0).backward()
    combined_loss(reference, 0).backward()
    assert_close(gradients_of(model), gradients_of(reference))
    assert {type(each) for each in model.parameters()} == {nn.Parameter}


@since(2, 1)
def test_each_parameter_may_be_stepped_by_a_hook_inside_backward():
    def run(wrap, loss_of):
        model = make_model()
        optimizers = {each: wrap(optim.SGD([each], 0.1)) for each in model.parameters()}

        def apply(parameter):
            optimizers[parameter].step()
            optimizers[parameter].zero_grad()

        for each in optimizers:
            each.register_post_accumulate_grad_hook(apply)
        for step in range(3):
            loss_of(model, step).backward()
        return model

    expected = run(lambda optimizer: optimizer, combined_loss)
    assert_same_weights(run(hvd.DistributedOptimizer, own_loss), expected)


def test_a_limit_that_binds_on_no_rank_may_be_checked_between_passes():
    def run(model, optimizer, loss_of):
        for step in range(2):
            loss_of(model, step).backward()
            nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        optimizer.step()
        return model

    model = run(*distributed(backward_passes_per_step=3), own_loss)
    assert_same_weights(model, run(*plain(), combined_loss))


@since(2, 1)
def test_a_later_hook_may_mask_a_gradient_that_fills_a_bucket():
    weight = nn.Parameter(torch.zeros(2**20))
    optimizer = hvd.DistributedOptimizer(optim.SGD([weight], 1))

    def mask(parameter):
        hvd.allreduce(torch.ones(1), name="later")  # What has been sent has now arrived.
        parameter.grad.data.mul_(hvd.rank())

    weight.register_post_accumulate_grad_hook(mask)
    for _ in range(2):
        optimizer.zero_grad()
        (3 * weight).sum().backward()
        optimizer.step()
    assert weight.unique().tolist() == [-6]


def test_gradients_that_arrive_in_inference_mode_are_ordinary_tensors():
    model, optimizer = distributed()
    if hvd.rank() > 0:
        own_loss(model, 0).backward()
    with torch.inference_mode():
        hvd.allreduce(torch.ones(1), name="loss")
    optimizer.step()
    assert not any(each.is_inference() for each in gradients_of(model).values())


def test_a_rank_may_skip_the_layer_of_a_smaller_process_set():
    pair = hvd.add_process_set([0, 1])
    shared, expert = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizers = [
        hvd.DistributedOptimizer(optim.SGD([shared], 1), op=hvd.Sum),
        hvd.DistributedOptimizer(optim.SGD([expert], 1), op=hvd.Sum, process_set=pair),
    ]
    for users in [0], [0, 1], [1]:
        (shared + (expert if hvd.rank() in users else 0)).sum().backward()
        hvd.allreduce(torch.ones(1), name="loss")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    hvd.remove_process_set(pair)
    assert (shared.item(), expert.item()) == (-9, 0 if hvd.rank() == 2 else -4)


def test_an_optimizer_that_only_one_rank_has_made_disturbs_no_namesake():
    extras = [distributed() for _ in range(hvd.rank() == 0)]
    model, optimizer = distributed()
    train(model, optimizer, own_loss)
    reference, optimizer = plain()
    train(reference, optimizer, combined_loss)
    assert_same_weights(model, reference)
    assert all(each.grad is None for extra, _ in extras for each in extra.parameters())


def test_passes_that_are_left_over_at_join_may_be_dropped_afterwards():
    model, optimizer = distributed(backward_passes_per_step=2)
    if hvd.rank() == 0:
        own_loss(model, 9).backward()
    hvd.join()
    train(model, optimizer, own_loss)
    reference, optimizer = plain()
    train(reference, optimizer, combined_loss)
    assert_same_weights(model, reference)
