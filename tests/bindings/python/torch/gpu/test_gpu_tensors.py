"""Our functions with CUDA tensors on simulated GPUs. Any misuse of those ends the rank."""

import copy
import gc

import pytest
import torch
from gpu_double import count, holding
from launcher_harness import eventually
from marks import needs_simulated_cuda, with_async_completion
from torch import nn

import horovod.torch as hvd
from horovod import _native
from horovod.torch.compiling import KEEPS_OPERATORS_IN_ORDER

pytestmark = [needs_simulated_cuda, pytest.mark.usefixtures("on_two_gpus")]


def gpu():
    return hvd.rank() + 1  # Never the default, and not the other rank's.


def on_gpu(value):
    if isinstance(value, nn.Module):
        return value.cuda(gpu())
    return value.detach().cuda(gpu()).requires_grad_(value.requires_grad)


def values_of(rank, *shape):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 9, shape, generator=generator).float()


def check(actual, expected):
    assert actual.device == torch.device("cuda", gpu())
    torch.testing.assert_close(actual.detach().cpu(), expected.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.complex64])
def test_every_collective(dtype):
    rank = hvd.rank()
    a, b = both = [values_of(each, 4, 3).to(dtype) for each in range(2)]
    own = on_gpu(both[rank])
    check(hvd.allreduce(own, op=hvd.Sum), a + b)
    check(hvd.allreduce_(own.clone().t(), op=hvd.Sum), (a + b).t())
    check(hvd.synchronize(hvd.allreduce_async(own, op=hvd.Sum)), a + b)
    check(hvd.grouped_allreduce([own, own[1]], op=hvd.Sum)[1], (a + b)[1])
    check(hvd.broadcast(own, 1), b)
    check(hvd.synchronize(hvd.broadcast_async_(own.clone(), 0)), a)
    check(hvd.allgather(own[: 1 + rank]), torch.cat([a[:1], b[:2]]))
    check(hvd.synchronize(hvd.allgather_async(own[:0])), a[:0])
    check(hvd.reducescatter(own[:3], op=hvd.Sum), (a + b)[:3].split(2)[rank])
    check(hvd.alltoall(own), torch.cat([a.chunk(2)[rank], b.chunk(2)[rank]]))
    if rank == 0:
        hvd.send(own, 1)
    else:
        check(hvd.recv(torch.empty_like(own), 0), a)


def test_received_splits_are_where_the_splits_were():
    own, splits = on_gpu(torch.arange(3.0)), torch.tensor([1, 2], dtype=torch.int32)
    expected = torch.full((2,), 1 + hvd.rank(), dtype=torch.int32)
    rows, received = hvd.alltoall(own, on_gpu(splits))
    check(rows, torch.tensor([[0.0, 0], [1.0, 2, 1, 2]][hvd.rank()]))
    check(received, expected)
    check(hvd.synchronize(hvd.alltoall_async(own, on_gpu(splits)))[1], expected)
    assert hvd.alltoall(own, splits)[1].is_cpu


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16),
        lambda x: hvd.allreduce(x, op=hvd.Max),
        hvd.allgather,
        lambda x: hvd.broadcast(x, 1),
        hvd.reducescatter,
        lambda x: hvd.alltoall(x, [1, 2])[0],
    ],
    ids=["compressed", "max", "allgather", "broadcast", "reducescatter", "alltoall"],
)
def test_gradients_are_those_of_cpu_tensors(operation):
    reference = values_of(hvd.rank(), 4, 3).requires_grad_()
    own = on_gpu(reference)
    for each in (reference, own):
        operation(each).square().sum().backward()
    check(own.grad, reference.grad)


def test_adasum_is_the_mean_within_a_host():
    own = on_gpu(values_of(hvd.rank(), 5).requires_grad_())
    result = hvd.allreduce(own, op=hvd.Adasum)
    check(result, (values_of(0, 5) + values_of(1, 5)) / 2)
    result.sum().backward()
    check(own.grad, torch.ones(5))


def test_sparse_entries_travel_on_the_gpu():
    entries = on_gpu(torch.tensor([[2.0, 0, 4], [0, 2.0, 4]])[hvd.rank()]).to_sparse()
    launches = count("nccl_launches")
    result = hvd.sparse_allreduce_async(entries, "s", hvd.Average)()
    assert result.is_sparse
    check(result.to_dense(), torch.tensor([1.0, 1, 4]))
    assert count("nccl_launches") > launches


@pytest.mark.skipif(not KEEPS_OPERATORS_IN_ORDER, reason="this PyTorch gets no operator")
def test_the_operator_of_compiled_graphs():
    from horovod.torch.collectives.allreduce_operator import _operator

    result = _operator(on_gpu(torch.ones(2)), None, hvd.Sum, 1.0, 3.0, 0)
    check(result, torch.full((2,), 6.0))
    assert torch.Tag.cudagraph_unsafe in _operator._opoverload.tags


def test_a_group_on_mixed_devices_is_refused():
    for other in (torch.ones(1), torch.ones(1, device="cuda:0")):
        with pytest.raises(hvd.HorovodInternalError, match="same device"):
            hvd.grouped_allreduce([on_gpu(torch.ones(1)), other])


@pytest.mark.parametrize("on_two_gpus", ["default"], indirect=True)
def test_a_handle_is_finished_only_once_the_gpu_has_run_it():
    own = on_gpu(torch.ones(2))
    hvd.allreduce(own)  # The communicator is made.
    with holding(torch.cuda.current_stream(gpu())):
        handle = hvd.allreduce_async(own)
        hvd.barrier()  # It has been launched.
        assert not hvd.poll(handle)
    assert hvd.synchronize(handle).tolist() == [1, 1]


@pytest.mark.parametrize("start", [hvd.allgather_async, hvd.alltoall_async])
@pytest.mark.parametrize("on_two_gpus", ["default"], indirect=True)
def test_an_operation_does_not_wait_for_what_is_queued_after_its_start(start):
    own = on_gpu(torch.ones(2))
    hvd.synchronize(start(own))  # The communicator is made.
    if hvd.rank() == 1:
        hvd.barrier()
        hvd.synchronize(start(own, name="late"))
        return
    handle = start(own, name="late")
    with holding(torch.cuda.current_stream(gpu())):
        hvd.barrier()
        assert eventually(lambda: hvd.poll(handle))
    result = hvd.synchronize(handle)
    assert set((result[0] if start is hvd.alltoall_async else result).tolist()) == {1}


def test_a_result_is_an_ordinary_tensor_and_one_that_nobody_takes_is_freed():
    own = on_gpu(torch.ones(2, 3))
    assert hvd.allgather(own)._base is None
    gc.collect()
    before = torch.cuda.memory_allocated(gpu())
    handle = hvd.allgather_async(own)
    _native.wait(handle)
    assert torch.cuda.memory_allocated(gpu()) > before
    _native.release(handle)
    assert torch.cuda.memory_allocated(gpu()) == before


@with_async_completion
def test_no_operation_makes_the_host_wait():
    own = on_gpu(torch.ones(2))
    hvd.allgather(own)  # The communicator is made.
    with holding(torch.cuda.current_stream(gpu())):
        results = [hvd.allreduce(own), hvd.allgather(own), hvd.alltoall(own), hvd.broadcast(own, 0)]
        with torch.cuda.stream(torch.cuda.Stream(gpu())):
            results.append(hvd.synchronize(hvd.allgather_async(torch.empty_like(own)[:0])))
    assert [each.tolist() for each in results] == [[1, 1], [1] * 4, [1, 1], [1, 1], []]


def new_model(norm):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4, bias=False), norm(4), nn.Tanh(), nn.Linear(4, 1))


def test_sync_batch_norm_reads_no_value_on_the_host():
    layer, batch = on_gpu(hvd.SyncBatchNorm(3, momentum=None)), values_of(0, 8, 3)
    own = on_gpu(batch.chunk(2)[hvd.rank()])
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(own)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check(layer.running_var, batch.var(0))


@pytest.mark.parametrize("options", [{}, {"groups": 2}, {"gradient_predivide_factor": 2.0}])
def test_training_equals_one_process_with_both_batches(options):
    reference, model = new_model(nn.BatchNorm1d), on_gpu(new_model(hvd.SyncBatchNorm))
    plain = torch.optim.SGD(reference.parameters(), lr=0.01, momentum=0.9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)
    for step in range(2):
        batch = values_of(step, 8, 3)
        own = on_gpu(batch.chunk(2)[hvd.rank()])
        for network, stepper, inputs in ((reference, plain, batch), (model, optimizer, own)):
            stepper.zero_grad()
            network(inputs).square().mean().backward()
            stepper.step()
    for name, expected in reference.state_dict().items():
        check(model.state_dict()[name], expected)


def test_a_group_may_span_devices_and_streams():
    devices = gpu(), gpu(), 3 * (gpu() - 1)
    weights = [nn.Parameter(torch.zeros(2, device=each)) for each in devices]
    weights.append(nn.Parameter(torch.zeros(2)))

    def accumulate_on_a_side_stream(weight):
        torch.cuda.set_stream(torch.cuda.Stream(weight.device))
        weight.grad = torch.full((2,), 1.0 + hvd.rank(), device=weight.device)

    def go_back_to_the_default_stream(weight):
        torch.cuda.set_stream(torch.cuda.default_stream(weight.device))

    for weight in weights[:3]:
        weight.register_post_accumulate_grad_hook(accumulate_on_a_side_stream)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(weights, lr=1), groups=[weights])
    for weight in weights[:3]:
        weight.register_post_accumulate_grad_hook(go_back_to_the_default_stream)
    torch.autograd.backward([each.sum() for each in weights])
    optimizer.step()
    assert [each.tolist() for each in weights] == [[-1.5, -1.5]] * 3 + [[-1, -1]]


def test_the_roots_state_arrives_on_each_ranks_own_device():
    reference = new_model(nn.BatchNorm1d)
    model = on_gpu(copy.deepcopy(reference))
    plain, optimizer = (torch.optim.Adam(each.parameters()) for each in (reference, model))
    for network, stepper in [(reference, plain), (model, optimizer)][: 2 - hvd.rank()]:
        for parameter in network.parameters():
            parameter.grad = torch.ones_like(parameter)
        stepper.step()
    state = hvd.elastic.TorchState(model, optimizer)
    state.sync()
    state.commit()
    model[0].weight.detach().zero_()
    state.restore()
    for own, expected in zip(model.parameters(), reference.parameters()):
        check(own, expected)
        check(optimizer.state[own]["exp_avg"], plain.state[expected]["exp_avg"])
        assert optimizer.state[own]["step"].is_cpu
        assert optimizer.state[own]["step"] == 1


def test_what_the_root_has_on_its_gpu_arrives_on_each_ranks_own():
    weight = nn.Parameter(on_gpu(values_of(0, 5)))
    optimizer = torch.optim.SGD([weight], 0.1)
    state = hvd.elastic.TorchState(optimizer=optimizer)
    if hvd.rank() == 0:
        optimizer.state[weight]["history"] = [on_gpu(values_of(1, 5))]
        optimizer.param_groups[0]["scale"] = on_gpu(values_of(1, 5))
        state.best = {"scores": on_gpu(values_of(1, 5))}
    state.sync()
    (past,) = optimizer.state[weight]["history"]
    for each in past, optimizer.param_groups[0]["scale"], state.best["scores"]:
        assert each.device == weight.device
        check(each, values_of(1, 5))


@pytest.mark.parametrize("name", ["OneBitAdam", "OneBitLamb"])
def test_a_one_bit_optimizer_gives_the_weights_that_it_gives_on_the_cpu(name):
    plain = [nn.Parameter(values_of(0, 3, 200)), nn.Parameter(values_of(1, 5))]
    moved = [nn.Parameter(on_gpu(each.detach())) for each in plain]
    optimizers = [getattr(hvd, name)(each, 0.1, warmup_steps=2) for each in (plain, moved)]
    for step in range(5):
        for twin, parameter in zip(plain, moved):
            twin.grad = values_of(2 * step + hvd.rank(), *twin.shape) - 4
            parameter.grad = on_gpu(twin.grad)
        for optimizer in optimizers:
            optimizer.step()
        optimizers[1].load_state_dict(optimizers[1].state_dict())
        hvd.broadcast_optimizer_state(optimizers[1], 0)
    for twin, parameter in zip(plain, moved):
        check(parameter, twin)
