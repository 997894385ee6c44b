"""Under every wrapper, ranks skip a step together or get an error."""

import math

import pytest
import torch
from marks import since
from sample_models import make_model, own_loss
from torch import nn, optim

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_two_ranks")


def wrapped(wrap, **options):
    def make(model):
        optimizer = optim.SGD(model.parameters(), 0.1, weight_decay=0.1)
        return wrap(optimizer, model.named_parameters(), **options)

    return make


WRAPPERS = {
    "distributed": wrapped(hvd.DistributedOptimizer),
    "short accumulation": wrapped(hvd.DistributedOptimizer, backward_passes_per_step=3),
    "adasum": wrapped(hvd.DistributedOptimizer, op=hvd.Adasum),
    "stage 1": wrapped(hvd.ShardedOptimizer),
    "stage 2": wrapped(hvd.ShardedOptimizer, stage=2, bucket_bytes=64),
    "one bit": lambda model: hvd.OneBitAdam(model.parameters(), weight_decay=0.1, warmup_steps=2),
}
under_each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def build(wrapper, has_idle_layer=False):
    model = nn.ModuleList([make_model(), *[nn.Linear(1, 1)] * has_idle_layer]).float()
    return model, WRAPPERS[wrapper](model)


def loss_of(model, step):
    return own_loss(lambda inputs: model[0](inputs.float()).double(), step)


def assert_same_on_all_ranks(model):
    weights = hvd.allgather(nn.utils.parameters_to_vector(model.parameters()).detach()[None])
    assert torch.equal(weights[0], weights[1])
    assert weights.isfinite().all()


@under_each_wrapper
@pytest.mark.parametrize("zeroed", ["optimizer", "module"])
@pytest.mark.parametrize("has_idle_layer", [False, True])
@pytest.mark.parametrize("droppers", [[1], [0, 1]], ids=["one", "all"])
def test_a_step_that_only_some_ranks_drop_raises_on_all(wrapper, zeroed, has_idle_layer, droppers):
    model, optimizer = build(wrapper, has_idle_layer)

    def train():
        for step in range(5):
            (optimizer if zeroed == "optimizer" else model).zero_grad()
            loss_of(model, step).backward()
            if step != 2 or hvd.rank() not in droppers:
                optimizer.step()

    if droppers == [1]:
        with pytest.raises(
            hvd.HorovodInternalError, match=r"out of step.*rank 1 (only|has dropped)"
        ):
            train()
    else:
        train()
        assert_same_on_all_ranks(model)


@under_each_wrapper
def test_a_layer_that_no_rank_uses_stays_as_it_is(wrapper):
    model, optimizer = build(wrapper, has_idle_layer=True)
    before = model[1].weight.item()
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    for step in range(4):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, step).backward()
        optimizer.step()
    assert model[1].weight.item() == before


@since(2, 4)
@under_each_wrapper
@pytest.mark.parametrize("unscales", [False, True])
def test_grad_scaler_skips_on_all_ranks_even_beside_one_without_backward(wrapper, unscales):
    model, optimizer = build(wrapper)
    scaler, moved = torch.amp.GradScaler("cpu", init_scale=1024.0), []
    for step in range(6):
        model.zero_grad()
        loss = scaler.scale(
            loss_of(model, step) * (math.inf if (step, hvd.rank()) in ((1, 1), (3, 0)) else 1)
        )
        if step not in (2, 3) or hvd.rank() == 0:
            loss.backward()
        before = model[0][0].weight.detach().clone()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(before, model[0][0].weight))
    assert moved == [True, False, True, False, True, True]
    assert scaler.get_scale() == 256
    assert_same_on_all_ranks(model)


@under_each_wrapper
def test_a_forgotten_broadcast_can_end_the_job(wrapper):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOROVOD_REPLICA_CHECK", "error")
        model, optimizer = build(wrapper)
    if wrapper.startswith("stage"):  # Each of its steps makes the weights equal.
        optimizer.param_groups[0]["lr"] += hvd.rank()
    model[0][3].bias.data += hvd.rank()

    def train():
        for step in range(5):
            optimizer.zero_grad()
            loss_of(model, step).backward()
            optimizer.step()

    with pytest.raises(
        hvd.HorovodInternalError, match=r"different models.*(3\.bias|0\.3|'lr').* rank 1"
    ):
        train()


@pytest.mark.parametrize("wrapper", ["short accumulation", "adasum", "stage 1", "stage 2"])
def test_a_rank_that_waits_elsewhere_instead_of_stepping_is_no_deadlock(wrapper):
    model, optimizer = build(wrapper)
    loss_of(model, 0).backward()
    with pytest.raises(hvd.HorovodInternalError, match=r"rank 0 is taking a step, while rank 1"):
        optimizer.step() if hvd.rank() == 0 else hvd.allreduce(torch.ones(1), name="elsewhere")
    if hvd.rank() == 0:  # The error has not withdrawn the other rank's call.
        hvd.allreduce(torch.ones(1), name="elsewhere")
    hvd.barrier()


@under_each_wrapper
def test_a_loss_of_zero_on_one_rank_drops_no_step(wrapper):
    model, optimizer = build(wrapper)
    for step in range(3):
        model.zero_grad()
        (loss_of(model, step) * hvd.rank()).backward()
        if wrapper != "stage 2":
            optimizer.synchronize()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert_same_on_all_ranks(model)


def test_replicas_are_compared_even_if_another_method_takes_the_steps():
    class TwoPhases(optim.SGD):
        def _step(self):
            optim.SGD.step(self)

    model = make_model(seed=hvd.rank())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOROVOD_REPLICA_CHECK", "error")
        optimizer = hvd.DistributedOptimizer(TwoPhases(model.parameters(), 0.01))

    def train():
        for step in range(30):
            optimizer.zero_grad()
            own_loss(model, step).backward()
            optimizer._step()

    with pytest.raises(hvd.HorovodInternalError, match="different models"):
        train()
