"""torch.compile gives the eager results, and compiles once."""

import subprocess
import sys
import time

import pytest
import torch
from launcher_harness import HANG_GUARD
from marks import on_two_ranks, since
from sample_models import (
    OPTIMIZERS,
    assert_close,
    assert_same_weights,
    batch_of,
    distributed,
    own_loss,
    train,
    trained_in_one_process,
)
from torch import nn

import horovod.torch as hvd


def on_ranks(test):
    """Compiling is slow, and the same for every backend and size, so one job will do."""
    test = pytest.mark.parametrize("backend", ["shm"], indirect=True, scope="session")(test)
    return on_two_ranks(pytest.mark.usefixtures("on_every_rank")(test))


pytestmark = since(2, 1)
in_one_graph = pytest.mark.skipif(
    not hvd.compiling.KEEPS_OPERATORS_IN_ORDER, reason="needs operators with effects"
)


def compiled(function, backend="aot_eager", **options):
    torch._dynamo.reset()
    return torch.compile(function, backend=backend, **options)


def run_steps(step, warm_up=1):
    """Five steps, of which only the first may compile."""
    results = [step(index) for index in range(warm_up)]
    frames = dict(torch._dynamo.utils.counters["frames"])
    results += [step(index) for index in range(warm_up, 5)]
    assert torch._dynamo.utils.counters["frames"] == frames
    return results


def total_of_ranks():
    return sum(range(1, hvd.size() + 1))


def test_importing_does_not_load_the_compiler():
    source = "import sys, horovod.torch; sys.exit('torch._dynamo' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", source], timeout=HANG_GUARD, check=False).returncode
        == 0
    )


@on_ranks
@pytest.mark.parametrize("fullgraph", [False, pytest.param(True, marks=in_one_graph)])
def test_a_model_with_an_allreduce_inside_trains_as_it_does_eagerly(fullgraph):
    def train_with(prepare):
        model, optimizer = distributed()

        def forward(inputs):
            hidden = model[1](model[0](inputs))
            return model[3](model[2](hidden - hvd.allreduce(hidden.mean(0), name="mean")))

        forward = prepare(forward)
        run_steps(lambda step: train(forward, optimizer, own_loss, [step]))
        return model

    model = train_with(lambda forward: compiled(forward, fullgraph=fullgraph))
    assert_same_weights(model, train_with(lambda forward: forward))


@on_ranks
def test_the_other_collectives_run_between_graphs():
    def exchange(x):
        handle = hvd.allreduce_async(x * 2, op=hvd.Sum)
        hvd.barrier()
        return (
            hvd.allgather(x + 1) * 2,
            hvd.broadcast(x + 1, 1) * 2,
            hvd.alltoall(x + 1) * 2,
            hvd.reducescatter(x + 1) * 2,
            hvd.grouped_allreduce([x, x + 1])[1] * hvd.size(),
            hvd.synchronize(handle) + 1,
        )

    def run(function, warm_up):
        rows = torch.arange(float(hvd.size())) + 10 * hvd.rank()
        return run_steps(lambda step: function(rows + step), warm_up)

    # The compiler takes a handle for a constant until it has seen it change.
    assert_close(run(compiled(exchange), warm_up=2), run(exchange, warm_up=0))


@on_ranks
@in_one_graph
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_allreduces_in_a_graph_are_neither_dropped_nor_merged_nor_reordered(compiler):
    def reduce(x):
        hvd.allreduce(x, op=hvd.Min)
        first, second = hvd.allreduce(x, op=hvd.Max), hvd.allreduce(x, op=hvd.Max)
        return hvd.allreduce(x, op=hvd.Sum), second, first

    # Only one rank compiles, so that any change would be a mismatch.
    function = compiled(reduce, compiler, fullgraph=True) if hvd.rank() == 0 else reduce
    results = function(torch.tensor([1.0 + hvd.rank()]))
    assert [each.item() for each in results] == [total_of_ranks(), hvd.size(), hvd.size()]


@on_ranks
def test_allreduce_in_place_with_compression_and_with_a_nonlinear_gradient():
    def reduce(x, counter):
        hvd.allreduce_(counter, op=hvd.Sum, postscale_factor=2)
        return hvd.allreduce(x * 2, op=hvd.Max, compression=hvd.Compression.fp16)

    x, counter = torch.tensor([1.0 + hvd.rank()], requires_grad=True), torch.ones(1)
    largest = compiled(reduce)(x, counter)
    largest.backward()
    assert (largest.item(), counter.item()) == (2 * hvd.size(), 2 * hvd.size())
    assert x.grad.item() == (2 * hvd.size() if hvd.rank() == hvd.size() - 1 else 0)


@on_ranks
def test_a_collective_that_needs_a_break_fails_under_fullgraph():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(lambda x: hvd.allgather(x + 1), fullgraph=True)(torch.ones(1))


@on_ranks
@pytest.mark.parametrize("part", ["model", "step", "loop"])
def test_training_with_a_compiled_part_matches_one_process(part):
    model, optimizer = distributed(OPTIMIZERS["AdamW"])
    forward = compiled(model) if part == "model" else model
    update = compiled(optimizer.step) if part == "step" else optimizer.step

    def learn(inputs, targets):
        optimizer.zero_grad()
        nn.functional.mse_loss(forward(inputs), targets).backward()
        update()

    learn = compiled(learn) if part == "loop" else learn
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    # The third step has the first replica check, and PyTorch 2.1 counts each new function it meets.
    run_steps(lambda step: learn(*batch_of(step, hvd.rank())), warm_up=3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    expected = trained_in_one_process(make_optimizer=OPTIMIZERS["AdamW"])
    # A compiled AdamW counts its steps in float32.
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=1e-5)


@on_ranks
def test_a_compiled_model_may_run_between_backward_and_step():
    model, optimizer = distributed()
    forward = compiled(model)

    def step(index):
        optimizer.zero_grad()
        loss = own_loss(forward, index)
        loss.backward()
        assert_close(own_loss(forward, index), loss)
        optimizer.step()

    run_steps(step)
    assert_same_weights(model, trained_in_one_process())


@on_ranks
@pytest.mark.parametrize("used", ["all", "own"])
def test_compiled_code_that_reads_gradients_waits_for_them(used):
    weights = [nn.Parameter(torch.zeros(1)) for _ in range(hvd.size())]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), op=hvd.Sum)
    total = compiled(lambda: sum(each.grad for each in weights if each.grad is not None) + 0)

    def step(index):
        optimizer.zero_grad()
        time.sleep(0.02 * hvd.rank())
        (index * (sum(weights) if used == "all" else weights[hvd.rank()])).backward()
        result = total().item()
        optimizer.step()
        return result

    terms = hvd.size() ** 2 if used == "all" else hvd.size()
    assert [step(index) for index in range(4)] == [index * terms for index in range(4)]


@on_ranks
def test_sync_batch_norm_in_a_compiled_model():
    layers = nn.Sequential(nn.Tanh(), hvd.SyncBatchNorm(1, eps=0), nn.Tanh())
    forward, joined = compiled(layers), torch.arange(2.0 * hvd.size()).reshape(-1, 1)
    outputs = run_steps(lambda _: forward(joined.chunk(hvd.size())[hvd.rank()]))
    expected = ((joined.tanh() - joined.tanh().mean()) / joined.tanh().std(False)).tanh()
    torch.testing.assert_close(outputs[-1], expected.chunk(hvd.size())[hvd.rank()])
