"""A rank's children and threads."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from launcher_harness import lines_of, run
from own_job import python
from registered_sets import registered

import horovod.torch as hvd


def sum_of_ones():
    return hvd.allreduce(torch.ones(()), op=hvd.Sum).item()


@pytest.mark.usefixtures("on_every_backend")
class TestInAJobThatGoesOn:
    def test_a_forked_child_knows_the_rank_but_cannot_speak_for_it(self):
        def child():
            with pytest.raises(hvd.HorovodInternalError, match=f"forked child of rank {rank}"):
                hvd.barrier()
            assert hvd.rank() == rank
            hvd.shutdown()

        rank, handle = hvd.rank(), hvd.allreduce_async(torch.ones(()), op=hvd.Sum)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert (hvd.synchronize(handle).item(), sum_of_ones()) == (hvd.size(), hvd.size())

    def test_persistent_loader_workers_outlive_a_shutdown(self):
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=1, persistent_workers=True, multiprocessing_context="fork"
        )
        hvd.send(torch.ones(1), hvd.rank() ^ 1)  # So that the worker inherits these sockets too.
        hvd.recv(torch.ones(1), hvd.rank() ^ 1)
        for _ in range(2):
            assert [hvd.allreduce(each, op=hvd.Sum).item() for each in loader] == [0, hvd.size()]
            hvd.barrier()
            hvd.shutdown()
            hvd.init()

    def test_forks_do_not_disturb_a_thread_that_reduces(self):
        with ThreadPoolExecutor(1) as pool:
            sums = pool.submit(lambda: {sum_of_ones() for _ in range(100)})
            for _ in range(3):
                if (child := os.fork()) == 0:
                    os._exit(hvd.rank())
                assert os.WEXITSTATUS(os.waitpid(child, 0)[1]) == hvd.rank()
            assert sums.result() == {hvd.size()}

    def test_threads_run_different_collectives_in_different_sets(self):
        rank, size, peer = hvd.rank(), hvd.size(), hvd.rank() ^ 1

        def exchange(tensor):
            hvd.send(tensor, peer)
            return hvd.recv(tensor, peer)

        def repeat(collective, ranks):
            for step in range(30):
                result = collective(torch.full((size,), 100 * step + rank))
                assert result.unique().tolist() == [100 * step + each for each in ranks]

        with registered(range(0, size, 2), range(1, size, 2)) as sets, ThreadPoolExecutor(
            5
        ) as pool:
            own = sets[rank % 2]
            tasks = [
                (lambda tensor: hvd.allgather(tensor, process_set=own), own.ranks),
                (lambda tensor: hvd.alltoall(tensor, name="a"), range(size)),
                (lambda tensor: hvd.broadcast(tensor, 1, "b"), [1]),
                (lambda tensor: hvd.allreduce(tensor, name="c", op=hvd.Max), [size - 1]),
                (exchange, [peer]),
            ]
            for outcome in [pool.submit(repeat, *task) for task in tasks[rank:] + tasks[:rank]]:
                outcome.result()

    def test_a_shutdown_ends_another_threads_wait(self):
        hvd.barrier()
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(hvd.allreduce, torch.ones(1), name=f"only{hvd.rank()}")
            hvd.barrier()
            hvd.shutdown()
            assert isinstance(waiting.exception(), hvd.HorovodInternalError)
        hvd.init()
        assert sum_of_ones() == hvd.size()


def test_a_child_that_runs_the_exit_handlers_leaves_the_job_alone(environment):
    program = python("""
        init()
        if os.fork() == 0:
            sys.exit(0)
        print(os.wait()[1], allgather_object(rank()))
    """)
    result = run("-np", "2", *program, env=environment)
    assert result.returncode == 0, result.stderr
    assert lines_of(result.stdout, 1) == [b"0 [0, 1]"]
