"""How jobs start and end. Each test has its own, without PyTorch where that plays no part."""

import signal

import pytest
from launcher_harness import (
    HANG_GUARD,
    eventually,
    hear_pids,
    last_line,
    lines_of,
    process_field,
    run,
    started,
    survivors,
)
from own_job import python, run_without_launcher


def test_a_script_without_a_launcher_is_rank_0_of_1():
    result = run_without_launcher("""
        import torch
        import horovod.torch as hvd

        os.environ["HOROVOD_FORCE_NCCL"] = "/no/such"
        hvd.shutdown()
        print(hvd.is_initialized(), hvd.gloo_built(), hvd.mpi_built(), hvd.nccl_built())
        hvd.init()
        print(hvd.rank(), hvd.size(), hvd.local_rank(), hvd.local_size())
        weight = torch.tensor([1.0, 2.0], requires_grad=True)
        print(hvd.allreduce(weight, postscale_factor=2).tolist(), hvd.allgather(weight).tolist())
        print(hvd.synchronize(hvd.broadcast_async(weight, 0)).tolist(), hvd.allgather_object("a"))

        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=0.5))
        hvd.broadcast_optimizer_state(optimizer, 0)
        weight.sum().backward()
        optimizer.step()
        print(weight.tolist())
    """)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        "False True True 0",
        "0 1 0 1",
        "[2.0, 4.0] [1.0, 2.0]",
        "[1.0, 2.0] ['a']",
        "[0.5, 1.5]",
    ]


def test_a_bad_setting_makes_init_raise_with_its_name():
    result = run_without_launcher("init()", HOROVOD_FUSION_THRESHOLD="plenty")
    error = result.stderr.splitlines()[-1]
    assert error.startswith("ValueError: Horovod initialization failed")
    assert "HOROVOD_FUSION_THRESHOLD" in error


def test_a_rank_without_a_free_descriptor_fails_to_join_and_says_why():
    program = python("""
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        try:
            init()
        except Exception as error:
            print(error)
    """)
    output = run("-np", "1", *program).stdout
    assert b"cannot join the job" in output
    assert b"Too many open files" in output


def test_ranks_on_two_hosts_know_their_places():
    program = python("""
        init()
        place = local_rank(), local_size(), cross_rank(), cross_size(), is_homogeneous()
        print(allgather_object(place))
    """)
    result = run("-np", "3", "-H", "localhost:2,127.0.0.1:1", *program)
    assert result.returncode == 0, result.stderr
    places = [(0, 2, 0, 2, False), (1, 2, 0, 1, False), (0, 1, 1, 2, False)]
    assert [lines_of(result.stdout, rank) for rank in range(3)] == [[str(places).encode()]] * 3


def test_a_job_that_never_calls_shutdown_ends_in_silence(environment):
    result = run("-np", "3", *python("init(); allgather_object(0)"), env=environment)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize(
    ("failure", "status", "verdict"),
    [
        ("raise KeyError('oops')", 1, "status 1"),
        ("sys.exit(7)", 7, "status 7"),
        ("os._exit(7)", 7, "status 7"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "SIGKILL"),
    ],
)
def test_the_launcher_blames_the_rank_that_failed_first(
    environment, failure, status, verdict, tmp_path
):
    # The others fail too, and may exit first. They ignore SIGTERM so as to get to their error, and
    # wait for each other's, or one's exit could cut off the operation that the other is finishing.
    program = python(f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        init()
        try:
            allgather_object(0)
            if rank() == 1:
                {failure}
            allgather_object(0)
        except HorovodInternalError as error:
            print(error)
            open(str(rank()), "w").close()
            while not (os.path.exists("0") and os.path.exists("2")):
                time.sleep(0.001)
            os._exit(3)
    """)
    result = run("-np", "3", *program, env=environment, cwd=tmp_path)
    assert result.returncode == status, result.stderr
    assert last_line(result.stderr).startswith("horovodrun: rank 1 on localhost ")
    assert verdict in last_line(result.stderr)
    for rank in (0, 2):
        assert b"rank 1" in b"\n".join(lines_of(result.stdout, rank)), result.stdout


def test_a_rank_that_exits_0_early_fails_the_operations_of_the_others(environment):
    program = python("init(); rank() == 1 or allgather_object(0)")
    result = run("-np", "2", *program, env=environment)
    assert result.returncode == 1
    error = lines_of(result.stderr, 0, "stderr")[-1].decode()
    assert "HorovodInternalError" in error
    assert "has been shut down" in error
    assert "rank 1" in error


@pytest.mark.parametrize(
    ("preparation", "blocked_call"), [("pass", "init()"), ("init()", "allgather_object(0)")]
)
def test_ctrl_c_raises_in_a_rank_that_waits_for_another(
    environment, preparation, blocked_call, tmp_path
):
    # Rank 1 outlives rank 0's wait, or its exit could end that wait in place of the signal.
    program = python(f"""
        is_waiter = os.environ["HOROVOD_RANK"] == "0"
        signal.signal(signal.SIGINT, signal.default_int_handler if is_waiter else signal.SIG_IGN)
        {preparation}
        try:
            print(os.getpid())
            if is_waiter:
                {blocked_call}
        except KeyboardInterrupt:
            open("interrupted", "w").close()
            raise
        while not os.path.exists("interrupted"):
            time.sleep(0.01)
    """)
    with started("-np", "2", *program, env=environment, cwd=tmp_path) as launcher:
        pids = hear_pids(launcher, 2)
        assert eventually(lambda: process_field(pids[0], "State") == "S")
        launcher.send_signal(signal.SIGINT)
        _, errors = launcher.communicate(timeout=HANG_GUARD)
    assert lines_of(errors, 0, "stderr")[-1] == b"KeyboardInterrupt"
    assert launcher.returncode == 1
    assert survivors(pids) == []
