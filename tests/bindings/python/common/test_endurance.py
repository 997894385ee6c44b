"""Memory, descriptors and threads stay flat, however long a process works."""

import pytest
import torch
from launcher_harness import eventually
from registered_sets import registered
from resource_usage import count_own, heap_kib, measure

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_backend")


def assert_flat(work, warm_up, count):
    work(range(warm_up))
    before = measure()
    work(range(warm_up, warm_up + count))
    after = measure()
    print(f"Before: {before}\nAfter {count} more: {after}")
    assert after.resident_kib - before.resident_kib < 8192
    # Buffers grow to fit the largest round so far, which with malloc's caches adds up to 300 KiB.
    # A link also holds a copy of what it sent, until it is idle.
    assert eventually(lambda: heap_kib() - before.heap_kib < 512)
    assert after.python_blocks - before.python_blocks < 500  # The interpreter has caches.
    assert after.mappings == before.mappings
    # What init has used for finding its peers may take a moment to go.
    assert eventually(lambda: count_own("task") <= before.threads)
    assert eventually(lambda: count_own("fd") <= before.descriptors)


def run_operations(numbers):
    tensor, peer = torch.ones(hvd.size()), hvd.rank() ^ 1
    starts = [
        lambda name: hvd.allreduce_async(tensor, name=name),
        lambda name: hvd.allgather_async(tensor, name),
        lambda name: hvd.broadcast_async(tensor, 0, name),
        lambda name: hvd.alltoall_async(tensor, None, name),
        lambda name: hvd.reducescatter_async(tensor, name),
        lambda name: hvd.grouped_allreduce_async([tensor, tensor], name=name),
    ]
    for first in numbers[::100]:
        # So long that even a short run would show them, if they were kept.
        names = [f"{number:0200}" for number in range(first, first + 100)]
        handles = [starts[index % len(starts)](name) for index, name in enumerate(names[2:])]
        hvd.send(tensor, peer, names[0])
        hvd.recv(torch.empty_like(tensor), peer, names[0])
        assert hvd.allreduce(tensor, name=names[1], op=hvd.Sum)[0] == hvd.size()
        for handle in handles:
            hvd.synchronize(handle)


def run_cycles(numbers):
    for number in numbers:
        hvd.allreduce_async(torch.ones(100_000), name=f"never matched {hvd.rank()}")
        if number % 2 == 0:
            hvd.send(torch.ones(100_000), hvd.rank() ^ 1, "never received")
            hvd.send(torch.tensor(number), hvd.rank() ^ 1)
            assert hvd.recv(torch.tensor(0), hvd.rank() ^ 1) == number
        if number % 3 == 0:
            with registered(range(1, hvd.size())) as (others,):
                assert not others.included() or hvd.allreduce(torch.ones(()), process_set=others)
            hvd.add_process_set(range(hvd.size() - 1))  # For the shutdown to remove.
        hvd.barrier()
        hvd.shutdown()
        hvd.init()


@pytest.mark.parametrize("count", [6000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_over_operations_with_ever_new_names(count):
    assert_flat(run_operations, 2000, count)


@pytest.mark.parametrize("count", [12, pytest.param(500, marks=pytest.mark.slow)])
def test_over_cycles_of_init_and_shutdown(count):
    assert_flat(run_cycles, 6, count)
