"""The backend "hvd" of torch.distributed, with CUDA tensors on simulated GPUs."""

import pytest
import torch
import torch.distributed as dist
from gpu_double import holding
from hvd_groups import all_gather_single, join_world, reduce_scatter_single
from marks import needs_simulated_cuda, with_async_completion
from sample_models import batch_of, make_model, plain, train, trained_in_one_process
from torch import nn

pytestmark = [needs_simulated_cuda, pytest.mark.usefixtures("on_two_gpus")]


@pytest.fixture(params=[False, True], ids=["blocking", "async_op"])
def async_op(request):
    return request.param


def join():
    """Returns the rank, whose GPU is the current one from now on."""
    rank, _ = join_world()
    torch.cuda.set_device(rank)
    return rank


def zeros(*sizes):
    return [torch.zeros(size, device="cuda") for size in sizes]


def test_results_reach_whichever_stream_waits():
    rank = join()
    with torch.cuda.stream(torch.cuda.Stream()):
        gathered, part, traded, received = zeros(8, 2, 4, 4)
        own = torch.arange(4.0, device="cuda") + 10 * rank
        total = own.clone()
        works = [
            dist.all_reduce(total, async_op=True),
            all_gather_single(gathered, own, async_op=True),
            reduce_scatter_single(part, own, async_op=True),
            dist.all_to_all_single(traded, own, async_op=True),
            dist.isend(own, 1) if rank == 0 else dist.irecv(received, 0),
        ]
    with torch.cuda.stream(torch.cuda.Stream()):
        for work in works:
            work.wait()
        assert total.tolist() == [10, 12, 14, 16]
        assert gathered.tolist() == [0, 1, 2, 3, 10, 11, 12, 13]
        assert part.tolist() == [[10, 12], [14, 16]][rank]
        assert traded.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
        assert rank == 0 or received.tolist() == [0, 1, 2, 3]


def test_operations_with_a_root_or_with_lists(async_op):
    def call(function, *arguments):
        work = function(*arguments, async_op=async_op)
        if async_op:
            work.wait()

    def values(tensors):
        return torch.stack(tensors).tolist()

    rank = join()
    own = torch.arange(2.0, device="cuda") + 10 * rank
    call(dist.broadcast, shared := own.clone(), 1)
    assert shared.tolist() == [10, 11]
    call(dist.reduce, mean := own.clone(), 1, dist.ReduceOp.AVG)
    assert rank == 0 or mean.tolist() == [5, 6]
    call(dist.all_gather, parts := zeros(2, 2), own)
    assert values(parts) == [[0, 1], [10, 11]]
    call(dist.gather, own, parts := zeros(2, 2) if rank == 0 else None, 0)
    assert rank == 1 or values(parts) == [[0, 1], [10, 11]]
    call(dist.scatter, part := torch.empty_like(own), [own, -own] if rank == 1 else None, 1)
    assert part.tolist() == [[10, 11], [-10, -11]][rank]
    call(dist.reduce_scatter, part, [own, -own])
    assert part.tolist() == [[10, 12], [-10, -12]][rank]
    call(dist.all_to_all, parts := zeros(2, 2), [own, -own])
    assert values(parts) == [[[0, 1], [10, 11]], [[0, -1], [-10, -11]]][rank]
    call(dist.all_reduce, sparse := own.to_sparse())
    assert sparse.to_dense().tolist() == [10, 12]


def test_a_future_orders_its_callbacks_and_its_readers():
    rank = join()
    with torch.cuda.stream(torch.cuda.Stream()):
        total = torch.full((2,), 1.0 + rank, device="cuda")
        torch.cuda._sleep(20_000_000)
        future = dist.all_reduce(total, async_op=True).get_future()
        doubled = future.then(lambda ended: 2 * ended.value()[0])
    with torch.cuda.stream(torch.cuda.Stream()):
        assert doubled.wait().tolist() == [6, 6]
    with torch.cuda.stream(torch.cuda.Stream()):
        assert future.wait()[0].tolist() == [3, 3]


@with_async_completion
def test_an_input_may_be_dropped_while_its_operation_is_queued():
    rank = join()
    own, other, gathered = torch.full((2,), 1.0 + rank, device="cuda"), *zeros(2, 4)
    all_gather_single(gathered, other)  # The communicator is made.
    user = torch.cuda.Stream()
    user.wait_stream(torch.cuda.current_stream())
    with holding(user):
        with torch.cuda.stream(user):
            all_gather_single(gathered, own)
        del own
        for each in [torch.empty_like(other) for _ in range(64)]:
            each.copy_(other)
    user.synchronize()
    assert gathered.tolist() == [1, 1, 2, 2]


def assert_trains_like_one_process(model):
    def own_loss(model, step):
        inputs, targets = (each.cuda() for each in batch_of(step, dist.get_rank()))
        return nn.functional.mse_loss(model(inputs), targets)

    train(model, torch.optim.SGD(model.parameters(), **plain()[1].defaults), own_loss)
    weights = [getattr(each, "full_tensor", each.detach)().cpu() for each in model.parameters()]
    torch.testing.assert_close(weights, list(trained_in_one_process().parameters()))


@pytest.mark.parametrize(
    "options",
    [{"bucket_cap_mb": 1e-4}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True}],
    ids=lambda options: next(iter(options)),
)
def test_ddp_ends_with_the_weights_of_one_process(options):
    rank = join()
    model = make_model(seed=rank).cuda()
    assert_trains_like_one_process(nn.parallel.DistributedDataParallel(model, [rank], **options))


def test_ddp_with_a_communication_hook_that_chains_futures():
    def hook(_, bucket):
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda ended: ended.value()[0] / 2)

    rank = join()
    model = nn.parallel.DistributedDataParallel(make_model().cuda(), [rank], bucket_cap_mb=1e-4)
    model.register_comm_hook(None, hook)
    assert_trains_like_one_process(model)


def test_fsdp2_ends_with_the_weights_of_one_process():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    join()
    model, mesh = make_model().cuda(), init_device_mesh("cuda", (2,))
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
    assert_trains_like_one_process(model)
