"""Operations that only some ranks start are reported, with who waits and who is missing."""

import re

import pytest
from launcher_harness import last_line, lines_of, read_until, run, started
from own_job import clean_environment, python, run_command

PRELUDE = """
    import array
    from horovod import _native
    from horovod.common.objects import as_buffer
    from horovod.common.waiting import join

    def gather(name, process_set=0):
        _native.allgather((as_buffer(array.array("B", b"x")),), None, "", name, process_set)

    def tell_error(action):
        try:
            action()
        except HorovodInternalError as error:
            print(error)

    init()
"""


def test_ranks_that_block_on_different_names_get_one_report_and_an_error():
    program = python(PRELUDE + '    tell_error(lambda: gather("ab"[rank()]))')
    result = run("-np", "2", "--stall-check-shutdown-time-seconds", "2", *program)
    errors = result.stderr.decode()
    assert result.returncode == 1
    assert errors.count("One or more tensors were submitted") == 1
    assert "Missing ranks:\n0!: [b]\n1!: [a]\n" in errors
    assert "nothing can match" in errors
    assert "Most likely, the ranks gave one operation different names" in errors
    assert "Will shutdown" in errors
    cause = (
        "the job stalled for 2 s, and has been shut down: rank 0 waits for rank 1 in "
        "ALLGATHER 'a', while rank 1 waits for rank 0 in ALLGATHER 'b'"
    )
    assert last_line(result.stderr) == f"horovodrun: {cause}"
    assert [lines_of(result.stdout, rank) for rank in (0, 1)] == [[cause.encode()]] * 2


@pytest.mark.slow
def test_a_send_past_a_gibibyte_of_unreceived_messages_is_reported():
    body = """
    message = as_buffer(array.array("B", [1]) * 2**26)
    for _ in range(17 if rank() == 0 else 0):
        _native.send((message,), None, "", "activations", 0, 1)
        print("sent")
    barrier()
    """
    result = run("-np", "2", "--stall-check-shutdown-time-seconds", "5", *python(PRELUDE + body))
    assert lines_of(result.stdout, 0) == [b"sent"] * 16
    assert "rank 0 waits for rank 1 in SEND 'activations'" in result.stderr.decode()
    assert "rank 1 has buffered 1 GiB from rank 0" in result.stderr.decode()


@pytest.mark.parametrize(
    ("mistake", "likely"),
    [
        ('if rank() == 0: gather("metric")', "only some ranks run a collective"),
        ('for _ in range(3 if rank() == 2 else 2): gather("gradient")', "uneven data"),
    ],
)
def test_a_deadlock_comes_with_its_likely_cause(mistake, likely):
    program = python(f"{PRELUDE}    {mistake}\n    barrier()")
    with started("-np", "3", "--stall-check-warning-time-seconds", "2", *program) as launcher:
        assert read_until(launcher.stderr.fileno(), rb"Most likely, (.*)\n")[1].startswith(
            likely.encode()
        )


def test_a_late_rank_is_named_but_not_those_outside_the_set_or_in_a_join(tmp_path):
    program = python(f"""{PRELUDE}
    pair = add_process_set([0, 2]).process_set_id
    while rank() == 2 and not os.path.exists({str(tmp_path / "go")!r}):
        time.sleep(0.01)
    if rank() != 1:
        gather("x", pair)
    join()
    """)
    with started("-np", "3", "--stall-check-warning-time-seconds", "1", *program) as launcher:
        report = read_until(launcher.stderr.fileno(), rb"(?s)for more than 1 seconds.\n(.*)`horo")
        (tmp_path / "go").touch()
        assert launcher.wait(60) == 0
    assert report[1].decode().splitlines() == [
        "  rank 0 waits for rank 2 in ALLGATHER 'x' of process set 1",
        "Missing ranks:",
        "2: [x]",
        "Alive, but busy with something else: rank 2. ",
    ]


def test_among_a_thousand_stalled_operations_six_are_listed():
    program = python(f"""{PRELUDE}
    if rank() == 0:
        for index in range(1000):
            _native.barrier((), lambda: None, "", f"op{{index}}", 0)
    time.sleep(300)
    """)
    with started("-np", "2", "--stall-check-warning-time-seconds", "1", *program) as launcher:
        listed = read_until(launcher.stderr.fileno(), rb"Missing ranks:\n1: \[(.*)]\n")[1].decode()
    assert re.fullmatch(r"(op\d+, ){5}op\d+ \.\.\.", listed)


def test_a_rank_that_is_late_for_init_is_named():
    program = python('if os.environ["HOROVOD_RANK"] == "1": time.sleep(300)\ninit()')
    with started("-np", "3", "--stall-check-warning-time-seconds", "1", *program) as launcher:
        assert read_until(launcher.stderr.fileno(), rb"for (.*) to call init\.\n")[1] == b"rank 1"


def test_the_check_can_be_turned_off():
    program = python(PRELUDE + "    time.sleep(2.5 * rank())\n    barrier()")
    limits = "--stall-check-warning-time-seconds=1", "--stall-check-shutdown-time-seconds=1"
    result = run("-np", "2", "--no-stall-check", *limits, *program, env=clean_environment())
    assert (result.returncode, result.stderr) == (0, b"")


def test_without_horovodrun_rank_0_writes_the_report():
    program = python(PRELUDE + '    tell_error(lambda: gather("ab"[rank()]))')
    mpirun = "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--host", "localhost:2"
    result = run_command([*mpirun, "-np", "2", *program], HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1")
    assert "Missing ranks:\n0!: [b]\n1!: [a]\n" in result.stderr
    assert result.stdout.count("the job stalled for 1 s") == 2
