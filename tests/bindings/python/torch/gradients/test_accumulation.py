"""backward_passes_per_step."""

import pytest
from sample_models import (
    assert_same_weights,
    combined_loss,
    distributed,
    loss_on,
    own_loss,
    plain,
    train,
    trained_in_one_process,
)

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")


def run_epochs(model, optimizer, loss_of, leftovers):
    """Two epochs of ten batches, with a step after every fourth."""
    for epoch in range(2):
        for batch in range(10):
            loss_of(model, 10 * epoch + batch).backward()
            if batch % 4 == 3 or (batch == 9 and leftovers == "step"):
                optimizer.step()
                optimizer.zero_grad()
        if leftovers == "drop":
            optimizer.zero_grad()
    return model


def accumulate(model, optimizer, loss_of, steps):
    for step in steps:
        loss_of(model, step).backward()
    optimizer.step()
    return model


@pytest.mark.parametrize("leftovers", ["step", "drop"])
def test_passes_are_summed_and_the_end_of_an_epoch_may_be_short(leftovers):
    model = run_epochs(*distributed(backward_passes_per_step=4), own_loss, leftovers)
    assert_same_weights(model, run_epochs(*plain(), combined_loss, leftovers))


def test_leftovers_that_run_into_the_next_epoch_are_an_error_with_the_count_and_the_fix():
    model, optimizer = distributed(backward_passes_per_step=4)
    with pytest.raises(AssertionError, match=r"backward_passes_per_step times \(4\).*zero_grad"):
        run_epochs(model, optimizer, own_loss, "keep")
    optimizer.zero_grad()


def test_training_can_go_on_after_one_pass_too_many():
    model, optimizer = distributed()
    own_loss(model, 0).backward()
    with pytest.raises(AssertionError, match="more than backward_passes_per_step times"):
        own_loss(model, 1).backward()
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())


def test_ranks_may_make_different_numbers_of_passes():
    model, optimizer = distributed(backward_passes_per_step=2, op=hvd.Sum)
    accumulate(model, optimizer, own_loss, [0, 1] if hvd.rank() == 0 else [0])

    def total(model, _):
        return hvd.size() * combined_loss(model, 0) + loss_on(model, 1, [0])

    assert_same_weights(model, accumulate(*plain(), total, [0]))


@pytest.mark.parametrize("restart", ["set_backward_passes_per_step", "load_state_dict"])
def test_the_count_can_be_restarted(restart):
    model, optimizer = distributed(backward_passes_per_step=2)
    own_loss(model, 0).backward()
    getattr(optimizer, restart)(optimizer.state_dict() if restart == "load_state_dict" else 2)
    accumulate(model, optimizer, own_loss, [1, 2])
    assert_same_weights(model, accumulate(*plain(), combined_loss, range(3)))


def test_load_state_dict_drops_pending_reductions():
    model, optimizer = distributed()
    own_loss(model, 9).backward()
    optimizer.load_state_dict(optimizer.state_dict())
    own_loss(model, 9).backward()
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())
