"""The backend "hvd" on the simulated GPU, whose tensors cannot pass PyTorch's dispatcher."""

import simulated_gpu
import torch
import torch.distributed as dist
from hvd_groups import join_world
from marks import since
from simulated_gpu import to_device

pytestmark = since(2, 16)


def test_results_reach_whichever_stream_waits(on_two_gpus):
    rank, _ = join_world()
    backend = dist.group.WORLD._backend
    with simulated_gpu.using(simulated_gpu.new_stream(rank)):
        gathered, part, traded, received = (
            to_device(torch.zeros(size), rank) for size in (8, 2, 4, 4)
        )
        own = to_device(torch.arange(4.0) + 10 * rank, rank)
        total = own.clone()
        works = [
            backend.allreduce([total], dist.AllreduceOptions()),
            backend.all_gather_single(gathered, own, None),
            backend.reduce_scatter_single(part, own, dist.ReduceScatterOptions()),
            backend.all_to_all_single(traded, own, [], [], None),
            backend.send([own], 1, 0) if rank == 0 else backend.recv([received], 0, 0),
        ]
    works[0].get_future().wait()
    with simulated_gpu.using(simulated_gpu.new_stream(rank)):
        for work in works:
            work.wait()
        assert total.tolist() == [10, 12, 14, 16]
        assert gathered.tolist() == [0, 1, 2, 3, 10, 11, 12, 13]
        assert part.tolist() == [[10, 12], [14, 16]][rank]
        assert traded.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
        assert rank == 0 or received.tolist() == [0, 1, 2, 3]
