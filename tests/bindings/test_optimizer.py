"""DistributedOptimizer, beside plain PyTorch in one process on the combined batches."""

import warnings

import pytest
import torch
from launcher_harness import eventually
from sample_models import (
    assert_close,
    assert_same_weights,
    combined_loss,
    gradients_of,
    loss_on,
    make_model,
    own_loss,
    train,
)
from torch import nn, optim

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")

OPTIMIZERS = {
    "SGD": lambda parameters: optim.SGD(parameters, lr=0.1),
    "momentum": lambda parameters: optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01),
    "AdamW": lambda parameters: optim.AdamW(parameters, lr=0.01),
}


def plain(make_optimizer=OPTIMIZERS["momentum"]):
    model = make_model()
    return model, make_optimizer(model.parameters())


def distributed(make_optimizer=OPTIMIZERS["momentum"], **options):
    model, optimizer = plain(make_optimizer)
    return model, hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def trained_in_one_process(loss_of=combined_loss, make_optimizer=OPTIMIZERS["momentum"]):
    model, optimizer = plain(make_optimizer)
    train(model, optimizer, loss_of)
    return model


def combined_gradients():
    model = make_model()
    combined_loss(model, 0).backward()
    return gradients_of(model)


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


def test_the_last_layer_is_reduced_before_backward_reaches_the_first():
    model, optimizer = distributed()
    expected = combined_gradients()["3.weight"]
    was_reduced = []

    def hold_backward(_gradient):
        was_reduced.append(eventually(lambda: torch.allclose(model[3].weight.grad, expected)))

    model[0].weight.register_hook(hold_backward)
    own_loss(model, 0).backward()
    optimizer.step()
    assert was_reduced == [True]


def test_parameters_need_no_names():
    model, optimizer = plain()
    train(model, hvd.DistributedOptimizer(optimizer), own_loss)
    assert_same_weights(model, trained_in_one_process())


def test_channels_last_weights():
    model, optimizer = plain()
    model.to(memory_format=torch.channels_last)
    train(model, hvd.DistributedOptimizer(optimizer), own_loss)
    assert_same_weights(model, trained_in_one_process())


def test_sum_adds_the_gradients():
    model, optimizer = distributed(op=hvd.Sum)
    train(model, optimizer, own_loss)
    reference = trained_in_one_process(lambda *batch: hvd.size() * combined_loss(*batch))
    assert_same_weights(model, reference)


def test_predividing_keeps_the_average():
    model, optimizer = distributed(gradient_predivide_factor=4.0)
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())


def test_fp16_compression_gives_the_average_at_half_precision():
    model, optimizer = distributed(compression=hvd.Compression.fp16)
    own_loss(model, 0).backward()
    optimizer.synchronize()
    torch.testing.assert_close(gradients_of(model), combined_gradients(), rtol=0, atol=1e-3)
    for gradient in gradients_of(model).values():
        assert torch.equal(gradient, gradient.half().double())


def test_passes_are_summed_and_a_short_last_step_is_reduced_too():
    def accumulate(model, optimizer, loss_of):
        for steps in ((0, 1, 2), (3, 4, 5), (6,)):
            optimizer.zero_grad()
            for step in steps:
                loss_of(model, step).backward()
            optimizer.step()
        return model

    model = accumulate(*distributed(backward_passes_per_step=3), own_loss)
    assert_same_weights(model, accumulate(*plain(), combined_loss))


def test_one_pass_too_many_is_an_error():
    model, optimizer = distributed()
    own_loss(model, 0).backward()
    with pytest.raises(AssertionError, match="more than backward_passes_per_step times"):
        own_loss(model, 1).backward()
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())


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


def test_ranks_may_use_different_parameters():
    def make_heads():
        return nn.ModuleList(make_model(seed) for seed in range(hvd.size() + 1))

    def loss_of_all_heads(heads, step):
        return sum(loss_on(heads[rank], step, [rank]) for rank in range(hvd.size())) / hvd.size()

    model, reference = make_heads(), make_heads()
    optimizer = hvd.DistributedOptimizer(OPTIMIZERS["SGD"](model.parameters()))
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


def test_a_sparse_gradient_is_refused():
    layer = nn.Embedding(4, 2, sparse=True)
    optimizer = OPTIMIZERS["SGD"](layer.parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, layer.named_parameters())
    with pytest.raises(NotImplementedError, match="'weight' is sparse"):
        layer(torch.tensor([1])).sum().backward()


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
        ({"groups": 2}, NotImplementedError, "groups="),
        ({"op": hvd.Adasum}, NotImplementedError, "Adasum"),
    ):
        with pytest.raises(error, match=cause):
            hvd.DistributedOptimizer(optimizer, **options)
    with pytest.raises(ValueError, match="distributed already"):
        hvd.DistributedOptimizer(hvd.DistributedOptimizer(optimizer))
