"""Whole jobs on simulated GPUs, whose ranks really die. They need no PyTorch."""

import re
import textwrap
from pathlib import Path

import pytest
from elastic_job import elastic_python, run_elastic, told
from gpu_double import HERE, PATH, VARIABLES
from launcher_harness import run
from own_job import clean_environment, python, run_command, run_without_launcher

from horovod import _native

PRELUDE = f"""\
os.environ.update({VARIABLES})
sys.path.append({str(HERE)!r})
from gpu_double import Vector, count, double
from horovod.common.gpus import confirm_gpu_results
from horovod.common.reduce_ops import Sum

def add_up(value, device=None):
    return Vector(local_rank() if device is None else device, [value]).run("allreduce", Sum, 1, 1)
"""
ASYNC_COMPLETION = 'os.environ["HOROVOD_ENABLE_ASYNC_COMPLETION"] = "1"\n'


def run_on_gpus(ranks, source, **variables):
    program = python(PRELUDE + textwrap.dedent(source))
    return run("-np", str(ranks), *program, env=clean_environment(**variables), text=True)


@pytest.mark.parametrize("nccl_version", ["21003", "22703"])
def test_ranks_in_a_kernel_learn_who_was_killed_and_exit(nccl_version):
    source = """
        init()
        assert add_up(1).read() == [3]
        if rank() == 1:
            double.hold(1, None)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        add_up(1)
        try:
            barrier()
            if rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            confirm_gpu_results()
        except HorovodInternalError as error:
            shutdown()
            print(f"left with {count('live_comms')} communicators: {error}", flush=True)
    """
    result = run_on_gpus(
        3, ASYNC_COMPLETION + textwrap.dedent(source), SIMULATED_GPU_NCCL_VERSION=nccl_version
    )
    assert result.returncode != 0
    reports = re.findall(r"left with 0 communicators: .*rank 1 .*killed", result.stdout)
    assert len(reports) == 2, result.stdout + result.stderr


def test_a_reset_makes_new_communicators_and_no_garbage_is_committed(tmp_path):
    source = """
        @elastic
        def train(state):
            while len(state.means) < 4:
                is_victim = len(state.means) == 2 and rank() == 1 and is_first_time("death")
                if is_victim:
                    double.hold(local_rank(), None)
                total = add_up(len(state.means))
                if is_victim:
                    time.sleep(0.2)  # The others get into their kernels, if they are not yet.
                    die()
                state.means.append(total.read()[0] / size())
                state.commit()
            if rank() == 0:
                tell((state.means, count("comms_made") > 1, count("live_comms")))

        init()
        train(make_state(means=[]))
    """
    program = elastic_python(PRELUDE + ASYNC_COMPLETION + textwrap.dedent(source))
    result = run_elastic(tmp_path, "localhost:3", program)
    assert told(result) == [([0, 1, 2, 3], True, 1)]


def test_ranks_that_share_a_gpu_get_right_results_and_one_notice():
    source = """
        init()
        for value in range(3):
            assert add_up(value, device=0).read() == [3 * value]
        assert Vector(0, [rank()]).run("allgather").read() == [0, 1, 2]
        assert count("nccl_calls") == 0
    """
    result = run_on_gpus(3, source)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("staged through host memory") == 1
    assert "share a GPU" in result.stderr


def test_adasum_takes_three_ranks_of_one_host_only_on_gpus():
    source = """
        from horovod.common.process_sets import global_process_set
        from horovod.common.reduce_ops import Adasum, check_adasum

        init()
        check_adasum(global_process_set, is_on_gpu=True)
        assert Vector(rank(), [3 * rank()]).run("allreduce", Adasum, 1, 1).read() == [3]
        barrier()
        print("the GPUs are done", flush=True)
        check_adasum(global_process_set, is_on_gpu=False)
    """
    result = run_on_gpus(3, source)
    assert "the GPUs are done" in result.stdout, result.stderr
    assert "power of 2 of ranks" in result.stderr


def test_a_c_program_may_take_a_result_in_the_order_of_the_librarys_stream():
    program = Path(PATH).with_name("gather_in_c")
    for completion in "01":
        variables = clean_environment(**VARIABLES, HOROVOD_ENABLE_ASYNC_COMPLETION=completion)
        result = run("-np", "2", program, env=variables, text=True)
        assert result.stdout.count("gathered 10 11") == 2, result.stderr


def test_nccl_is_found_in_a_wheel_on_the_path(tmp_path):
    (tmp_path / "nvidia/nccl/lib").mkdir(parents=True)
    (tmp_path / "nvidia/nccl/lib/libnccl.so.2").symlink_to(PATH)
    source = """
        from horovod.common import capabilities, util
        print(capabilities.nccl_built(), capabilities.cuda_built(), util.gpu_available("torch"))
    """
    result = run_without_launcher(
        source, PYTHONPATH=str(tmp_path), SIMULATED_GPU_NCCL_VERSION="21605"
    )
    assert result.stdout == "21605 True True\n", result.stderr


def test_nothing_is_linked_to_cuda_or_nccl():
    listing = run_command(["ldd", _native.__file__]).stdout
    libraries = [line.split()[0] for line in listing.splitlines()]
    assert any(name.startswith("libhvd.so") for name in libraries)
    assert not [name for name in libraries if re.match("lib(cu|nccl|nv)", name)]
