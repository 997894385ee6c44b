"""How jobs of MXNet begin and end."""

import re
import sys
import textwrap

from launcher_harness import CHECKOUT, last_line, lines_of, run
from own_job import clean_environment, run_command

EXAMPLE = CHECKOUT / "examples" / "mxnet_mnist.py"
PRELUDE = "import os, sys, time, mxnet as mx, horovod.mxnet as hvd\none = mx.nd.ones(1)\n"


def program(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


def run_on_two_ranks(source, **variables):
    return run("-np", "2", *program(source), env=clean_environment(**variables))


def test_without_a_launcher_it_is_a_job_of_one_and_the_naive_engine_works_too():
    source = """
        try:
            hvd.allreduce(one)
        except RuntimeError as error:
            print(error)
        hvd.init()
        print(hvd.size(), hvd.allreduce(one, prescale_factor=3).asscalar())
    """
    result = run_command(program(source), MXNET_ENGINE_TYPE="NaiveEngine")
    assert "has not been initialized" in result.stdout, result.stderr
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "1 3.0")


def test_a_rank_that_leaves_first_finishes_its_operations_at_shutdown_and_at_exit():
    result = run_on_two_ranks("""
        for leave in hvd.shutdown, sys.exit:
            hvd.init()
            time.sleep(0.3 * hvd.rank())
            total = hvd.allreduce(hvd.allreduce(one, op=hvd.Sum), op=hvd.Sum)
            if hvd.rank():
                print(total.asscalar())
            leave()
    """)
    assert (result.returncode, lines_of(result.stdout, 1)) == (0, [b"4.0"] * 2), result.stderr


def test_a_rank_that_raises_does_not_wait_for_its_operations():
    result = run_on_two_ranks("""
        hvd.init()
        total = hvd.allreduce(one, name=f"only on {hvd.rank()}")
        1 / 0 if hvd.rank() else total.asnumpy()
    """)
    assert result.returncode == 1
    assert last_line(result.stderr).startswith("horovodrun: rank 1 on localhost")
    assert re.search(rb"\[0]<stderr>:.*MXNetError: .*rank 1", result.stderr), result.stderr


def test_a_death_surfaces_as_an_error_that_names_the_rank():
    result = run_on_two_ranks("""
        hvd.init()
        os._exit(5) if hvd.rank() else hvd.allreduce(one).asnumpy()
    """)
    assert result.returncode == 5
    assert re.search(rb"\[0]<stderr>:.*MXNetError: .*rank 1", result.stderr), result.stderr


def test_a_rank_can_fork_while_an_operation_is_in_flight():
    result = run_on_two_ranks("""
        hvd.init()
        time.sleep(0.3 * hvd.rank())
        total = hvd.allreduce(one, op=hvd.Sum)
        import os
        os.waitpid(os.fork() or os._exit(0), 0)
        loader = mx.gluon.data.DataLoader([1.0, 2.0], 2, num_workers=1)
        print(total.asscalar(), hvd.allreduce(next(iter(loader)), op=hvd.Sum).asnumpy())
    """)
    assert (result.returncode, lines_of(result.stdout, 0)) == (0, [b"2.0 [2. 4.]"]), result.stderr


def test_check_build_ticks_mxnet_and_tries_it():
    report = run("--check-build", "--verbose").stdout.decode()
    assert re.search(r"MXNet: +1\.9\.1 at /\S+; an allreduce on 2 ranks gave the right", report)
    assert "[X] MXNet" in run("--check-build").stdout.decode()


def test_the_example_learns_the_digits():
    result = run("-np", "2", sys.executable, EXAMPLE, "--epochs", "3")
    assert result.returncode == 0, result.stderr
    match = re.search(rb"Accuracy on 1000 held-out images: ([\d.]+)%", result.stdout)
    assert float(match[1]) > 92
