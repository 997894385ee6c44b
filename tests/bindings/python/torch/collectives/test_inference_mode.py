"""Collectives whose operands, start and end lie inside or outside of torch.inference_mode."""

import itertools

import pytest
import torch
import torch.distributed as dist
from hvd_groups import join_world
from marks import needs_simulated_cuda, since, with_async_completion
from sample_tensors import assert_same, sample

import horovod.torch as hvd

MODES = list(itertools.product([False, True], repeat=3))


def operands(device):
    """Each rank's values, and a function that makes this rank's operand of them."""
    both = [sample(rank, (4, 2)) for rank in range(2)]
    own = both[hvd.rank()]
    yield both, lambda: own.to(device, copy=True)
    # The library works on a copy of this one, which is written back at the end.
    yield both, lambda: own.t().contiguous().to(device).t()


def check_handles(device):
    rank = hvd.rank()
    for ((a, b), make), (made, started, ended) in itertools.product(operands(device), MODES):
        mean, gathered = (a + b) / 2, torch.cat([a, b])
        share, traded = mean.chunk(2)[rank], torch.cat([a.chunk(2)[rank], b.chunk(2)[rank]])

        def receive(tensor):
            hvd.send(tensor, 1 - rank)
            return hvd.recv_async(tensor, 1 - rank)

        for start, expected in (
            (hvd.allreduce_async, mean),
            (hvd.allreduce_async_, mean),
            (lambda tensor: hvd.grouped_allreduce_async_([tensor]), mean),
            (hvd.allgather_async, gathered),
            (lambda tensor: hvd.broadcast_async(tensor, 1), b),
            (lambda tensor: hvd.broadcast_async_(tensor, 1), b),
            (hvd.reducescatter_async, share),
            (lambda tensor: hvd.alltoall_async(tensor, tensor.new_full((2,), 2).int()), traded),
            (receive, (b, a)[rank]),
        ):
            with torch.inference_mode(made):
                tensor = make()
            with torch.inference_mode(started):
                handle = start(tensor)
            with torch.inference_mode(ended):
                result = hvd.synchronize(handle)
            assert_same((result[0] if isinstance(result, tuple) else result).cpu(), expected)


def check_works(device):
    rank, _ = join_world()
    for ((a, b), make), (made, started, ended) in itertools.product(operands(device), MODES):
        with torch.inference_mode(made):
            total, copied, traded, own, part, *gathered = (make() for _ in range(7))
            sparse = make().cpu().to_sparse()
        with torch.inference_mode(started):
            works = [
                dist.all_reduce(total, async_op=True),
                dist.broadcast(copied, 1, async_op=True),
                dist.all_to_all_single(traded, own, async_op=True),
                dist.all_gather(gathered, own, async_op=True),
                dist.reduce_scatter(part, [own, own], async_op=True),
                dist.all_reduce(sparse, async_op=True),
            ]
        with torch.inference_mode(ended):
            works[0].get_future().wait()  # Another thread ends this one.
            for work in works:
                work.wait()
        found = total, copied, traded, *gathered, part, sparse.to_dense()
        expected = a + b, b, torch.cat([a.chunk(2)[rank], b.chunk(2)[rank]]), a, b, a + b, a + b
        assert_same([each.cpu() for each in found], expected)


@pytest.mark.usefixtures("on_two_ranks")
def test_handles():
    check_handles("cpu")


@since(2, 16)
@pytest.mark.usefixtures("on_two_ranks")
def test_torch_distributed():
    check_works("cpu")


@needs_simulated_cuda
@with_async_completion
@pytest.mark.usefixtures("on_two_gpus")
def test_handles_on_gpus():
    check_handles(torch.device("cuda", hvd.rank()))


@since(2, 16)
@with_async_completion
@pytest.mark.usefixtures("on_two_gpus")
def test_torch_distributed_on_gpus():
    torch.cuda.set_device(hvd.rank())
    check_works("cuda")


@pytest.mark.usefixtures("on_two_ranks")
def test_parameters_that_are_reduced_inside_can_still_be_trained():
    weight = torch.nn.Parameter(torch.full((3, 2), float(hvd.rank())).t())
    with torch.inference_mode():
        assert_same(hvd.allreduce(weight), torch.full((2, 3), 0.5))
        hvd.allreduce_(weight)
    weight.square().sum().backward()
    assert_same(weight.grad, torch.ones(2, 3))
