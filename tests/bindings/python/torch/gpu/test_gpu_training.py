"""Training on simulated GPUs ends with the weights of one process on the CPU."""

import copy
import math

import pytest
import torch
from marks import needs_simulated_cuda, with_async_completion
from sample_models import (
    OPTIMIZERS,
    batch_of,
    combined_loss,
    loss_on,
    make_model,
    plain,
    train,
    trained_in_one_process,
)
from torch import nn, optim

import horovod.torch as hvd

pytestmark = [needs_simulated_cuda, pytest.mark.usefixtures("on_two_gpus")]
WRAPPERS = {
    "distributed": hvd.DistributedOptimizer,
    "grouped": lambda *both: hvd.DistributedOptimizer(*both, groups=2),
    "stage 1": lambda *both: hvd.ShardedOptimizer(*both, stage=1, bucket_bytes=64),
    "stage 2": lambda *both: hvd.ShardedOptimizer(*both, stage=2, bucket_bytes=64),
}
with_each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def gpu():
    return hvd.rank() + 1  # Never the default, and not the other rank's.


def prepare(wrapper, kind="momentum", **conversions):
    model = make_model().to(gpu(), **conversions)
    return model, WRAPPERS[wrapper](OPTIMIZERS[kind](model.parameters()), model.named_parameters())


def own_loss(model, step, dtype=torch.float64):
    inputs, targets = (
        each.to(dtype).pin_memory().cuda(gpu(), non_blocking=True)
        for each in batch_of(step, hvd.rank())
    )
    return nn.functional.mse_loss(model(inputs), targets)


def check(model, reference, tolerance=1e-9):
    weights = {name: each.cpu().double() for name, each in model.state_dict().items()}
    torch.testing.assert_close(weights, dict(reference.state_dict()), rtol=0, atol=tolerance)


@with_each_wrapper
def test_channels_last_weights_on_a_side_stream(wrapper):
    with torch.cuda.stream(torch.cuda.Stream(gpu())):
        model, optimizer = prepare(wrapper, "AdamW", memory_format=torch.channels_last)
        train(model, optimizer, own_loss)
        check(model, trained_in_one_process(make_optimizer=OPTIMIZERS["AdamW"]))


@with_each_wrapper
def test_the_step_may_run_on_another_stream_than_the_passes(wrapper):
    model, optimizer = prepare(wrapper)
    main, side = torch.cuda.current_stream(gpu()), torch.cuda.Stream(gpu())
    for step in range(5):
        optimizer.zero_grad()
        own_loss(model, step).backward()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            optimizer.step()
        main.wait_stream(side)
    check(model, trained_in_one_process())


@with_each_wrapper
def test_with_autocast_both_ranks_skip_the_step_in_which_one_overflows(wrapper):
    model, optimizer = prepare(wrapper, dtype=torch.float32)
    scaler = torch.amp.GradScaler(init_scale=8.0)
    for step in range(3):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = own_loss(model, step, torch.float32)
        scaler.scale(loss * (math.inf if (step, hvd.rank()) == (1, 1) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    reference, lone = plain()
    train(reference, lone, combined_loss, [0, 2])
    check(model, reference, tolerance=1e-3)


def test_adasum_takes_the_mean_of_the_changes_within_a_host():
    model = make_model().cuda(gpu())
    optimizer = OPTIMIZERS["AdamW"](model.parameters())
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=hvd.Adasum)
    train(model, optimizer, own_loss)

    replicas = [plain(OPTIMIZERS["AdamW"]) for _ in range(2)]
    for step in range(5):
        for rank, replica in enumerate(replicas):
            train(*replica, lambda *batch, rank=rank: loss_on(*batch, [rank]), [step])
        for first, second in zip(*(each.state_dict().values() for each, _ in replicas)):
            second.copy_(first.lerp_(second, 0.5))
    check(model, replicas[0][0])


@pytest.mark.parametrize("sparse_as_dense", [False, True])
@pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam])
def test_sparse_gradients(kind, sparse_as_dense):
    def loss_of(table, step, rank):
        rows = torch.tensor([1, 1, 2 + step + rank], device=table.weight.device)
        return table(rows).square().sum()

    torch.manual_seed(0)
    reference = nn.Embedding(10, 3, sparse=True).double()
    table = copy.deepcopy(reference).cuda(gpu())
    optimizer = hvd.DistributedOptimizer(
        kind(list(table.parameters()), lr=0.1), op=hvd.Sum, sparse_as_dense=sparse_as_dense
    )
    train(table, optimizer, lambda *both: loss_of(*both, hvd.rank()))
    lone = kind(list(reference.parameters()), lr=0.1)
    train(reference, lone, lambda *both: loss_of(*both, 0) + loss_of(*both, 1))
    assert table.weight.grad.is_sparse
    check(table, reference)


@with_async_completion  # Compiling is slow, so one job will do.
def test_a_compiled_step_with_an_allreduce_inside():
    model, optimizer = prepare("distributed")

    def learn(inputs, targets):
        optimizer.zero_grad()
        hvd.allreduce(nn.functional.mse_loss(model(inputs), targets)).backward()
        optimizer.step()

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = torch.compile(learn, backend="aot_eager")
    for step in range(5):
        compiled(*(each.cuda(gpu()) for each in batch_of(step, hvd.rank())))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    check(model, trained_in_one_process())
