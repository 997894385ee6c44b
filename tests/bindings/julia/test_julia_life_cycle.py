"""How a Julia rank finds the library, and how it meets interrupts and failures."""

import os
import signal
import sys
from pathlib import Path

from julia_harness import HERE, assert_success, run_alone, run_job
from launcher_harness import lines_of

RANKS = HERE / "ranks"


def test_without_a_launcher_the_library_is_that_of_horovodrun_on_the_path():
    program = "import Horovod; Horovod.init(); print(Horovod.allgather(7))"
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = run_alone("--compile=min", "-e", program, PATH=path)
    assert_success(result)
    assert result.stdout == b"[7]"


def test_a_missing_library_is_an_error_that_says_what_to_set(tmp_path):
    missing = tmp_path / "libhvd.so.1"
    program = "import Horovod; try Horovod.init() catch error; showerror(stdout, error) end"
    result = run_alone("--compile=min", "-e", program, HOROVOD_LIBRARY=str(missing))
    assert_success(result)
    for part in ("Horovod.LibraryError", str(missing), "set HOROVOD_LIBRARY"):
        assert part in result.stdout.decode()


def test_killing_a_rank_raises_an_exception_on_the_others():
    # A mismatch first, so that nothing is left to compile in the 2 seconds that survivors get.
    program = """
        import Horovod
        Horovod.init()
        attempt(x) = try Horovod.allreduce(x) catch error; println(sprint(showerror, error)) end
        attempt(zeros(Horovod.rank() + 1))
        Horovod.barrier()
        Horovod.rank() == 1 && @ccall raise(9::Cint)::Cint
        attempt(zeros(1))
    """
    result = run_job(2, "-e", program)
    assert result.returncode == 128 + signal.SIGKILL
    report = lines_of(result.stdout, 0)[-1]
    assert report.startswith(b"Horovod.JobFailedError: ")
    assert b"rank 1" in report
    assert b"SIGKILL" in report


def test_a_signal_ends_a_rank_that_is_inside_the_library():
    program = """
        import Horovod
        Horovod.init()
        Horovod.remove_process_set(Horovod.add_process_set([0])) # Compiles it.
        Horovod.rank() == 1 && Horovod.recv!([0], 0)
        @ccall system("(sleep 0.5; kill -TERM $(getpid())) &"::Cstring)::Cint
        Horovod.add_process_set([0])
    """
    assert run_job(2, "--compile=min", "-e", program).returncode == 128 + signal.SIGTERM


def test_ctrl_c_ends_a_wait_and_the_job_goes_on(tmp_path):
    result = run_job(2, "--compile=min", "--threads=1", RANKS / "interrupts.jl", tmp_path)
    assert_success(result)
    assert result.stdout.count(b"Test Summary:") == 2


def test_a_shutdown_keeps_finished_results_and_ends_copies_of_sets():
    result = run_job(2, "--compile=min", "--threads=1", RANKS / "resets.jl")
    assert_success(result)
    assert result.stdout.count(b"Test Summary:") == 2


def test_an_elastic_job_goes_on_from_its_last_commit():
    options = "--min-np", "1", "-H", "localhost:1,127.0.0.1:1"
    result = run_job(2, "--compile=min", RANKS / "elastic.jl", launcher=options)
    assert_success(result)
    assert result.stdout.endswith(b"[2, 2, 1, 1]\n")
