"""A group's timeout ends the wait for a missing rank, and names it."""

import sys
import textwrap
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hvd_groups import join_world
from launcher_harness import run
from marks import since
from own_job import clean_environment

import horovod.torch as hvd

pytestmark = since(2, 6)
SHORT = timedelta(milliseconds=200)


def short_group(ranks=None):
    """Only rank 0 is impatient. The first group makes the process set, at any pace."""
    dist.new_group(ranks)
    return dist.new_group(ranks, timeout=SHORT if dist.get_rank() == 0 else timedelta(hours=1))


def test_a_barrier_names_the_missing_ranks_and_ends_only_its_group(on_two_hosts):
    rank, _ = join_world()
    group = short_group([0, 2, 3])
    if rank == 3:
        present = dist.barrier(group, async_op=True)  # It counts although nobody waits for it.
    dist.barrier()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"barrier: .* 0\.2 s .* for rank 2$"):
            dist.barrier(group)
        with pytest.raises(dist.DistBackendError, match=r"out of use.*rank 2"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == 4
    if rank == 2:
        dist.barrier(group)
    if rank == 3:
        present.wait()


def test_a_monitored_barrier_has_a_timeout_of_its_own(on_two_hosts):
    rank, _ = join_world()
    group = dist.new_group()
    if rank == 1:
        dist.barrier(group, async_op=True)
    hvd.barrier()
    if rank == 2:
        with pytest.raises(RuntimeError, match=r"monitored_barrier: .* for ranks 0, 3$"):
            group.monitored_barrier(SHORT)
    hvd.barrier()
    if rank in (0, 3):
        dist.barrier(group)


def test_new_group_names_the_member_that_never_calls_it(on_two_hosts):
    rank, _ = join_world()
    # No other test makes a group of these two.
    for caller, absent in (0, 3), (3, 0):
        if rank == caller:
            with pytest.raises(RuntimeError, match=rf"new_group: .* for rank {absent}$"):
                dist.new_group([0, 3], timeout=SHORT, use_local_synchronization=True)
        dist.barrier()


def test_an_operation_that_finished_in_time_may_be_waited_for_at_any_time(on_two_ranks):
    join_world()
    group = short_group()
    work = dist.all_reduce(total := torch.ones(1), group=group, async_op=True)
    dist.barrier()
    time.sleep(2 * SHORT.total_seconds())
    work.wait()
    assert total.item() == 2


def run_job(source, ranks=2):
    script = textwrap.dedent(source)
    return run("-np", str(ranks), sys.executable, "-c", script, env=clean_environment(), text=True)


def test_a_stuck_backward_pass_ends_the_job_and_names_the_rank():
    result = run_job("""
        import time, torch, torch.distributed as dist, horovod.torch
        from datetime import timedelta

        dist.init_process_group("hvd")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        if dist.get_rank() == 1:
            time.sleep(3600)
        model(torch.ones(2)).sum().backward()
    """)
    assert result.returncode == 1
    assert "all_reduce: its timeout of 1 s passed while it waited for rank 1" in result.stderr


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("dist.recv(own, 1, group)", "recv"),
        ("poll(dist.all_reduce(own, group=group, async_op=True))", "all_reduce"),
    ],
    ids=["recv", "polled"],
)
def test_a_late_rank_gets_the_error_and_touches_no_tensor(tmp_path, call, name):
    result = run_job(f"""
        import os, time, pytest, torch, torch.distributed as dist, horovod.torch
        from datetime import timedelta

        def poll(work):
            while not work.is_completed():
                time.sleep(0.01)
            work.wait()

        dist.init_process_group("hvd")
        group = dist.new_group(timeout=timedelta(seconds=0.2))
        own = torch.ones(100_000)  # A small one is copied at the start, and might still be summed.
        expected = "timed out in torch.distributed's {name}: .* 0.2 s .* for rank 1"
        if dist.get_rank() == 0:
            with pytest.raises(dist.DistBackendError, match=expected):
                {call}
            open({str(tmp_path / "late")!r}, "w")
        else:
            while not os.path.exists({str(tmp_path / "late")!r}):
                time.sleep(0.01)
            with pytest.raises(RuntimeError, match="rank 0 on .* " + expected):
                dist.all_reduce(own, group=group)
        assert own.eq(1).all()
    """)
    assert result.returncode == 0, result.stderr


def test_a_callback_that_never_returns_is_named():
    result = run_job("""
        import threading, pytest, torch, torch.distributed as dist, horovod.torch as hvd
        from datetime import timedelta

        dist.init_process_group("hvd")
        if dist.get_rank() == 0:
            released = threading.Event()
            first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            first.then(lambda _: released.wait())
            dist.group.WORLD.set_timeout(timedelta(seconds=0.1))
        hvd.barrier()
        with pytest.raises(RuntimeError, match="queued behind a future's callback"):
            if dist.get_rank() == 1:
                dist.all_reduce(torch.ones(1))
                hvd.barrier()
            dist.all_reduce(torch.ones(1))
        if dist.get_rank() == 0:
            released.set()
    """)
    assert result.returncode == 0, result.stderr


def test_a_rank_may_exit_while_a_future_with_a_callback_is_pending():
    result = run_job("""
        import time, pytest, torch, torch.distributed as dist, horovod.torch as hvd

        dist.init_process_group("hvd")
        if dist.get_rank() == 0:
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            future.then(lambda _: (time.sleep(0.2), print("called back")))
        else:
            with pytest.raises(RuntimeError, match="shut down"):
                hvd.barrier()
    """)
    assert result.returncode == 0, result.stderr
    assert "called back" in result.stdout
