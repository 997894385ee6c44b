"""The variables with which job scripts tune Horovod."""

import os

import pytest
from launcher_harness import lines_of
from own_job import run_on_two_ranks

TUNING = {
    "AUTOTUNE": "1",
    "AUTOTUNE_WARMUP_SAMPLES": "5",
    "AUTOTUNE_STEPS_PER_SAMPLE": "20",
    "AUTOTUNE_BAYES_OPT_MAX_SAMPLES": "30",
    "AUTOTUNE_GAUSSIAN_PROCESS_NOISE": "0.5",
    "ADASUM_MPI_CHUNK_SIZE": "1024",
    "BATCH_D2D_MEMCOPIES": "0",
    "CACHE_CAPACITY": "0",
    "CCL_CACHE": "1",
    "CYCLE_TIME": "3.5",
    "DISABLE_GROUP_FUSION": "1",
    "DISABLE_NVTX_RANGES": "1",
    "DYNAMIC_PROCESS_SETS": "1",
    "ENABLE_ASYNC_COMPLETION": "1",
    "FUSION_THRESHOLD": "0",
    "HIERARCHICAL_ALLGATHER": "1",
    "HIERARCHICAL_ALLREDUCE": "1",
    "MPI_THREADS_DISABLE": "1",
    "NUM_NCCL_STREAMS": "2",
    "TORUS_ALLREDUCE": "1",
}

PRINT_CORES = """
    init()
    from pathlib import Path
    threads = {}
    while "hvd-engine" not in threads:  # A thread names itself once it runs.
        for task in Path("/proc/self/task").iterdir():
            try:
                threads[(task / "comm").read_text().strip()] = int(task.name)
            except OSError:
                pass
    print(sorted(os.sched_getaffinity(threads["hvd-engine"])))
    print(sorted(os.sched_getaffinity(0)))
    barrier()  # The thread ends when any rank leaves.
"""
CORES = sorted(os.sched_getaffinity(0))


def test_all_are_accepted_in_silence():
    variables = {f"HOROVOD_{name}": value for name, value in TUNING.items()}
    result = run_on_two_ranks("init(); print(allgather_object(rank()))", **variables)
    assert (result.returncode, result.stderr) == (0, b"")
    assert lines_of(result.stdout, 1) == [b"[0, 1]"]


def test_they_are_read_by_init_and_not_at_import():
    result = run_on_two_ranks("os.environ['HOROVOD_CACHE_CAPACITY'] = 'many'; init()")
    assert b"initialization failed: HOROVOD_CACHE_CAPACITY" in result.stderr


def test_thread_affinity_pins_the_background_thread_of_each_local_rank():
    result = run_on_two_ranks(PRINT_CORES, HOROVOD_THREAD_AFFINITY=f"{CORES[-1]},{CORES[0]}")
    for rank, core in enumerate([CORES[-1], CORES[0]]):
        assert lines_of(result.stdout, rank) == [b"[%d]" % core, str(CORES).encode()], result.stderr


@pytest.mark.parametrize("cores", [str(CORES[0]), "99999,99999"], ids=["too few", "absent"])
def test_an_affinity_that_cannot_be_had_is_logged_and_pins_nothing(cores):
    result = run_on_two_ranks(PRINT_CORES, HOROVOD_THREAD_AFFINITY=cores)
    assert result.returncode == 0, result.stderr
    assert lines_of(result.stdout, 0) == [str(CORES).encode()] * 2
    assert b"HOROVOD_THREAD_AFFINITY" in result.stderr
