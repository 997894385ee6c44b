"""Joining, leaving and joining again, in a job that goes on."""

import os
from pathlib import Path

import pytest
import torch

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")


def sum_of_ones():
    return hvd.allreduce(torch.ones(()), op=hvd.Sum).item()


def test_a_rank_knows_its_place():
    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    assert hvd.is_initialized() is True
    assert (hvd.rank(), hvd.size()) == (rank, size)
    assert (hvd.local_rank(), hvd.local_size()) == (rank, size)
    assert (hvd.cross_rank(), hvd.cross_size()) == (0, 1)
    assert hvd.is_homogeneous() is True
    everybody = hvd.global_process_set
    assert (everybody.rank(), everybody.size(), everybody.ranks) == (rank, size, list(range(size)))


def test_the_job_runs_on_the_backend_that_was_asked_for(backend):
    lines = Path("/proc/self/maps").read_text().splitlines()
    shares_memory = any("/memfd:" in line and " rw-s " in line for line in lines)
    assert shares_memory == (backend == "shm")


def test_a_repeated_init_does_nothing():
    handle = hvd.allreduce_async(torch.ones(()), op=hvd.Sum)
    if hvd.rank() == 0:
        hvd.init()
    assert hvd.synchronize(handle).item() == hvd.size()


def test_the_job_can_be_joined_again_and_again():
    place = hvd.rank(), hvd.size()
    for _ in range(10):
        hvd.shutdown()
        hvd.shutdown()
        assert hvd.is_initialized() is False
        with pytest.raises(ValueError, match="has not been initialized"):
            hvd.rank()
        with pytest.raises(hvd.HorovodInternalError, match="has not been initialized"):
            sum_of_ones()
        hvd.init()
        assert (hvd.rank(), hvd.size()) == place
        assert sum_of_ones() == hvd.size()


def test_shutdown_forgets_handles_and_names():
    handle = hvd.allreduce_async(torch.ones(5), name=f"unmatched{hvd.rank()}")
    hvd.barrier()
    hvd.shutdown()
    hvd.init()
    assert hvd.synchronize(handle) is None
    assert hvd.allreduce(torch.ones(()), name="unmatched0", op=hvd.Sum).item() == hvd.size()


def test_one_ranks_shutdown_fails_the_pending_and_later_operations_of_the_others():
    if hvd.rank() == 1:
        hvd.barrier()
    else:
        handle = hvd.allreduce_async(torch.ones(()), name="pending")
        hvd.barrier()
        with pytest.raises(hvd.HorovodInternalError, match="has been shut down"):
            hvd.synchronize(handle)
        with pytest.raises(hvd.HorovodInternalError, match="has been shut down"):
            sum_of_ones()
        assert hvd.is_initialized() is True
    hvd.shutdown()
    hvd.init()
    assert sum_of_ones() == hvd.size()


def test_gradients_that_are_final_outlast_a_shutdown():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), op=hvd.Sum)
    weight.sum().backward()
    hvd.barrier()
    hvd.shutdown()
    hvd.init()
    optimizer.step()
    assert weight.item() == -hvd.size()


def test_data_loader_workers_come_and_go_without_disturbing_the_job():
    # The workers ask for the rank, as scripts do to seed them.
    loader = torch.utils.data.DataLoader(
        range(4),
        num_workers=1,
        collate_fn=lambda _: torch.tensor(hvd.rank()),
        multiprocessing_context="fork",
    )
    assert [hvd.allreduce(rank, op=hvd.Max).item() for rank in loader] == [hvd.size() - 1] * 4
    assert sum_of_ones() == hvd.size()
