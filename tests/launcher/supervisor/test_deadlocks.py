"""A deadlock ends the job, and nothing that only looks like one does."""

import contextlib
import subprocess
import time

import pytest
from elastic_job import elastic_python, environment_in
from launcher_harness import HANG_GUARD, hear_pids, last_line, read_until, run, started
from own_job import clean_environment, python, run_command

LIMIT = {"HOROVOD_DEADLOCK_SHUTDOWN_TIME_SECONDS": "2"}
# Well over the limit, and the heartbeats that it takes to see a deadlock.
PATIENCE = 6

DEADLOCK = """
    def log_metric():
        allgather_object(0, name="metric")

    def next_step():
        allgather_object(0, name="gradient")

    init()
    print(os.getpid())
    log_metric() if rank() == 0 else next_step()
"""


def test_a_deadlock_ends_the_job_with_the_report_and_every_stack():
    result = run("-np", "3", *python(DEADLOCK), env=clean_environment(**LIMIT))
    assert result.returncode == 1
    report, first, others = result.stderr.decode().split("\nStacks of ")
    assert (
        "Missing ranks:\n0!: [allgather_object.gradient]\n1!: [allgather_object.metric]" in report
    )
    assert "this is a deadlock" in report
    assert "--stall-check-shutdown-time-seconds 0" in report
    assert first.startswith("rank 0:")
    assert "in log_metric" in first
    assert others.startswith("ranks 1-2:")
    assert "in next_step" in others
    assert last_line(result.stderr).startswith(
        "horovodrun: the job was deadlocked for 2 s, and has been shut down: rank 0 waits for"
    )


def test_a_thread_that_waits_for_an_idle_program_keeps_no_deadlock_alive():
    beside = """
        import subprocess, threading
        threading.Thread(target=subprocess.run, args=[["sleep", "1000"]], daemon=True).start()
        init()
        allgather_object(0, name=str(rank()))
    """
    result = run("-np", "2", *python(beside), env=clean_environment(**LIMIT))
    assert "the job was deadlocked" in last_line(result.stderr)


def test_the_report_tells_that_the_job_has_ten_minutes():
    options = "-np=2", "--stall-check-warning-time-seconds=2"
    with started(*options, *python(DEADLOCK), env=clean_environment()) as launcher:
        assert read_until(launcher.stderr.fileno(), rb"will be ended .* (\d+) s\. ")[1] == b"600"


def test_a_deadlock_of_threads_ends_the_job_without_horovodrun_too():
    program = python("""
        from concurrent.futures import ThreadPoolExecutor
        init()
        print(ThreadPoolExecutor().submit(allgather_object, 0, str(rank())).exception())
    """)
    mpirun = "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--host", "localhost:2"
    result = run_command([*mpirun, "-np", "2", *program], **LIMIT)
    assert result.stdout.count("the job was deadlocked for 2 s") == 2
    assert "Stacks of rank" in result.stderr


def test_an_elastic_job_is_ended_and_not_reset(tmp_path):
    program = elastic_python("""
        init()
        elastic(lambda state: allgather_object(0, name=str(rank())))(make_state())
    """)
    options = "-np=2", "--host-discovery-script=echo localhost:2"
    result = run(*options, *program, env={**environment_in(tmp_path), **LIMIT})
    assert result.returncode == 1
    assert result.stderr.count(b"this is a deadlock") == 1
    assert last_line(result.stderr) == "horovodrun: a reset cannot mend a deadlock"


def waits_on_two_threads(blocked, late):
    """Rank 1 needs `late` from rank 0, whose other thread is blocked until rank 1 has had that."""
    return f"""
    import threading
    def is_released(): return os.path.exists(os.environ["RELEASE"])
    def compute():
        while not is_released(): sum(range(10_000))
    def sleep():
        while not is_released(): time.sleep(0.3)
    def compute_in_a_pool():
        import multiprocessing
        with multiprocessing.get_context("fork").Pool(1) as pool: pool.apply(compute)
    def blocked(): allgather_object(0, name="second")
    def late():
        {late}
        allgather_object(0, name="first")

    init()
    print(os.getpid())
    if rank() == 1:
        allgather_object(0, name="first")
        blocked()
    else:
        main, other = {"(blocked, late)" if blocked == "main" else "(late, blocked)"}
        thread = threading.Thread(target=other)
        thread.start()
        main()
        thread.join()
    """


SLOW_RANK = """
    init()
    print(os.getpid())
    while rank() == 0 and not os.path.exists(os.environ["RELEASE"]):
        time.sleep(0.1)
    barrier()
"""
# Ranks 0 and 1 are deadlocked, but rank 2 has work of its own.
BYSTANDER = """
    from horovod.common.objects import allgather_object_in
    from horovod.common.process_sets import global_process_set
    init({arguments})
    pair = {pair}
    print(os.getpid())
    if os.environ["HOROVOD_RANK"] == "2":
        shutdown()
        while not os.path.exists(os.environ["RELEASE"]):
            time.sleep(0.1)
    else:
        allgather_object_in(pair, 0, str(rank()))
"""
BYSTANDERS = {
    "has shut down": BYSTANDER.format(arguments="", pair="add_process_set([0, 1])"),
    "is in another job": BYSTANDER.format(
        arguments="[2] if os.environ['HOROVOD_RANK'] == '2' else [0, 1]",
        pair="global_process_set",
    ),
}
HEALTHY = {
    "a slow rank": SLOW_RANK,
    "a thread that computes": waits_on_two_threads("main", "compute()"),
    "a main thread that sleeps": waits_on_two_threads("other", "sleep()"),
    "a pool of processes that computes": waits_on_two_threads("other", "compute_in_a_pool()"),
    "a main thread that runs a program": waits_on_two_threads("other", "os.system('read line')"),
    "a thread at a prompt": waits_on_two_threads("main", "input()"),
}
KEPT = {
    "a shutdown time of 0": ["--stall-check-shutdown-time-seconds=0"],
    "no stall check": ["--no-stall-check"],
}


@pytest.fixture(scope="module")
def spared(tmp_path_factory):
    """The jobs run side by side, for longer than a deadlock would last."""
    release = tmp_path_factory.mktemp("deadlocks") / "release"
    options = {"env": clean_environment(RELEASE=str(release), **LIMIT), "stdin": subprocess.PIPE}
    commands = {name: python(source) for name, source in HEALTHY.items()}
    commands.update({name: [*flags, *python(DEADLOCK)] for name, flags in KEPT.items()})
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, command in commands.items():
            jobs[name] = stack.enter_context(started("-np=2", *command, **options))
        for name, source in BYSTANDERS.items():
            jobs[name] = stack.enter_context(started("-np=3", *python(source), **options))
        for name, job in jobs.items():
            hear_pids(job, 3 if name in BYSTANDERS else 2)
        time.sleep(PATIENCE)
        outcomes = {name: job.poll() for name, job in jobs.items()}
        release.touch()
        yield jobs, outcomes


@pytest.mark.parametrize("name", HEALTHY)
def test_a_job_that_can_go_on_is_waited_for(spared, name):
    job = spared[0][name]
    _, errors = job.communicate(b"\n", timeout=HANG_GUARD)
    assert job.returncode == 0, errors.decode()


@pytest.mark.parametrize("name", KEPT)
def test_a_deadlocked_job_is_kept_for(spared, name):
    assert spared[1][name] is None


@pytest.mark.parametrize("name", BYSTANDERS)
def test_a_deadlock_ends_the_job_only_after_the_exit_of_a_rank_that(spared, name):
    jobs, outcomes = spared
    assert outcomes[name] is None
    assert b"was deadlocked" in jobs[name].communicate(timeout=HANG_GUARD)[1]
