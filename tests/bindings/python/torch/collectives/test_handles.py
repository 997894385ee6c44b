"""Asynchronous operations: matching by name, handles, threads and interrupts."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest
import torch
from launcher_harness import eventually, process_field
from sample_tensors import assert_same, sample, samples

import horovod.torch as hvd
from horovod.common.waiting import synchronize_all

pytestmark = pytest.mark.usefixtures("on_every_rank")


def test_names_match_in_any_order():
    order = random.Random(hvd.rank())
    for _ in range(3):  # Later passes find the names in the cache.
        handles = {
            length: hvd.allreduce_async(sample(hvd.rank(), (length,)), name=f"{length}", op=hvd.Sum)
            for length in order.sample(range(200), 200)
        }
        for length in order.sample(range(200), 200):
            assert_same(hvd.synchronize(handles[length]), samples((length,)).sum(0))


def test_one_name_serves_different_collectives_at_once():
    tensor = sample(hvd.rank(), (4,))
    reduced = hvd.allreduce_async(tensor, name="shared", op=hvd.Sum)
    gathered = hvd.allgather_async(tensor, name="shared")
    copied = hvd.broadcast_async(tensor, 1, name="shared")
    assert_same(hvd.synchronize(copied), sample(1, (4,)))
    assert_same(hvd.synchronize(gathered), samples((4,)).flatten())
    assert_same(hvd.synchronize(reduced), samples((4,)).sum(0))


def test_an_operation_is_pending_and_holds_its_name_until_all_ranks_start_it():
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(torch.ones(()), name="early", op=hvd.Sum)
        assert hvd.poll(handle) is False
        with pytest.raises(ValueError, match="same name as another tensor"):
            hvd.allreduce_async(torch.ones(()), name="early")
    hvd.barrier()
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(torch.ones(()), name="early", op=hvd.Sum)
    assert eventually(lambda: hvd.poll(handle))
    assert hvd.synchronize(handle).item() == hvd.size()


def test_an_operation_runs_while_nobody_waits_or_polls():
    tensor = torch.ones(())
    handle = hvd.allreduce_async_(tensor, op=hvd.Sum)
    assert eventually(lambda: tensor.item() == hvd.size())
    hvd.synchronize(handle)


def test_a_dropped_handle_still_runs_and_a_failed_one_polls_true():
    tensor = torch.ones(())
    assert hvd.allreduce_async_(tensor, op=hvd.Sum) >= 1
    failing = hvd.allreduce_async(torch.ones(hvd.rank()))
    assert eventually(lambda: hvd.poll(failing) and tensor.item() == hvd.size())
    with pytest.raises(hvd.HorovodInternalError):
        hvd.synchronize(failing)
    assert hvd.synchronize(failing) is None


def test_synchronize_consumes_the_handle():
    handle = hvd.allreduce_async(torch.ones(()))
    assert hvd.synchronize(handle).item() == 1
    for unknown in (handle, 0, -1, 2**80):
        assert hvd.synchronize(unknown) is None
        with pytest.raises(ValueError, match="handle is unknown"):
            hvd.poll(unknown)


def test_the_input_outlives_the_callers_hold_on_it():
    # So large that freeing it would unmap it.
    shape = (10_000_000,)
    tensor = torch.full(shape, hvd.rank() + 1.0)
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(tensor, name="orphan", op=hvd.Min)
        tensor.data = torch.zeros(1)
        del tensor
    hvd.barrier()
    if hvd.rank() != 0:
        handle = hvd.allreduce_async(tensor, name="orphan", op=hvd.Min)
    assert torch.equal(hvd.synchronize(handle), torch.ones(shape))


def test_threads_may_block_in_different_operations():
    def reduce_repeatedly(thread):
        values = (torch.tensor(100 * thread + step) for step in range(50))
        return [hvd.allreduce(value, name=f"thread{thread}", op=hvd.Sum).item() for value in values]

    # Each rank starts them in another order, so none could finish if a wait held the GIL.
    threads = [(hvd.rank() + offset) % 4 for offset in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for thread, sums in zip(threads, pool.map(reduce_repeatedly, threads)):
            assert sums == [hvd.size() * (100 * thread + step) for step in range(50)]


def test_a_barrier_waits_for_every_rank(tmp_path):
    for rank in range(hvd.size()):
        if rank == hvd.rank():
            (tmp_path / str(rank)).write_text("here")
        hvd.barrier()
        assert (tmp_path / str(rank)).read_text() == "here"


@pytest.mark.parametrize("form", ["blocking", "async"])
def test_ctrl_c_abandons_the_wait_but_not_the_operation(form, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pid = hvd.broadcast_object(os.getpid())
    about_to_wait = tmp_path / "about-to-wait"
    tensor = torch.ones(3)

    if hvd.rank() == 0:
        handle = hvd.allreduce_async_(tensor, name="late", op=hvd.Sum) if form == "async" else None

        def wait():
            about_to_wait.touch()
            return (
                hvd.synchronize(handle) if handle else hvd.allreduce_(tensor, None, "late", hvd.Sum)
            )

        with pytest.raises(KeyboardInterrupt):
            wait()
    elif hvd.rank() == 1:
        assert eventually(lambda: about_to_wait.exists() and process_field(pid, "State") == "S")
        os.kill(pid, signal.SIGINT)

    hvd.barrier()
    if hvd.rank() != 0:
        hvd.allreduce_(tensor, name="late", op=hvd.Sum)
    elif form == "async":
        assert hvd.synchronize(handle) is tensor
    assert eventually(lambda: tensor.tolist() == [hvd.size()] * 3)
    hvd.barrier()


@pytest.mark.parametrize("is_plain", [False, True])
def test_an_interrupt_as_the_operation_finishes_loses_nothing(tmp_path, is_plain):
    def interrupt(*_):
        raise TimeoutError

    signal.signal(signal.SIGUSR1, interrupt)
    pid = hvd.broadcast_object(os.getpid())
    about_to_wait = tmp_path / "about-to-wait"
    tensor = torch.ones(3, 2) if is_plain else torch.ones(2, 3).T  # This has to be copied back.

    if hvd.rank() == 0:
        handle = hvd.allreduce_async_(tensor, op=hvd.Sum)

        def wait():
            about_to_wait.touch()
            hvd.synchronize(handle) if is_plain else synchronize_all([handle])

        with pytest.raises(TimeoutError):
            wait()
        assert hvd.synchronize(handle) is tensor
    else:
        if hvd.rank() == 1:
            assert eventually(lambda: about_to_wait.exists() and process_field(pid, "State") == "S")
            os.kill(pid, signal.SIGUSR1)
        hvd.allreduce_(tensor, op=hvd.Sum)
    assert tensor.unique().tolist() == [hvd.size()]


def test_the_memory_of_an_interrupted_call_outlives_the_callers_hold_on_it(tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pid = hvd.broadcast_object(os.getpid())
    about_to_wait = tmp_path / "about-to-wait"
    tensor = torch.ones(10_000_000)

    def reduce():
        return hvd.allreduce_(tensor, name="orphan", op=hvd.Sum)

    if hvd.rank() == 0:
        with pytest.raises(KeyboardInterrupt):
            about_to_wait.touch() or reduce()
        tensor.data = torch.zeros(1)
    elif hvd.rank() == 1:
        assert eventually(lambda: about_to_wait.exists() and process_field(pid, "State") == "S")
        os.kill(pid, signal.SIGINT)
    hvd.barrier()
    if hvd.rank() != 0:
        assert reduce().unique().tolist() == [hvd.size()]
    hvd.barrier()


def test_two_threads_cannot_wait_for_one_handle():
    if hvd.rank() == 0:
        handle = hvd.allreduce_async(torch.ones(()), name="contested", op=hvd.Sum)
        with ThreadPoolExecutor(2) as pool:
            waits = as_completed([pool.submit(hvd.synchronize, handle) for _ in range(2)])
            refused = next(waits).exception()
            hvd.barrier()
            assert "another thread is waiting" in str(refused)
            assert next(waits).result().item() == hvd.size()
    else:
        hvd.barrier()
        hvd.allreduce(torch.ones(()), name="contested", op=hvd.Sum)
