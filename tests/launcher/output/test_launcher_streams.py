"""Output from the ranks, and input to rank 0."""

import os
import pty
import re
import signal
import subprocess

import pytest
from launcher_harness import (
    HANG_GUARD,
    HOROVODRUN,
    TWO_HOSTS,
    eventually,
    hear_pids,
    last_line,
    lines_of,
    process_field,
    python,
    read_until,
    run,
    shell,
    started,
    survivors,
)

# Rank 0 writes until its own pipe has stayed full for a while, and says how much that was.
FLOOD = """
    import select
    written = 0
    while rank == 0 and written < 200 << 20 and select.select([], [1], [], 0.3)[1]:
        written += os.write(1, b"x" * 1023 + b"\\n")
    os.write(2, b"pid %d wrote %d\\n" % (os.getpid(), written))
    time.sleep(300)
"""


def hear_flood(launcher, count):
    """Each rank's (bytes written, pid), the quiet ranks first."""
    pattern = rb"pid (\d+) wrote (\d+)\n"
    reports = [read_until(launcher.stderr.fileno(), pattern) for _ in range(count)]
    return sorted((int(report[2]), int(report[1])) for report in reports)


def test_bytes_pass_through_with_only_tags_added():
    result = run("-np", "1", *shell(r"printf 'a\0\xff\nb\r\nc\rlast'; printf 'oops\n' >&2"))
    assert result.stdout == b"[0]<stdout>:a\0\xff\n[0]<stdout>:b\r\n[0]<stdout>:c\r[0]<stdout>:last"
    assert result.stderr == b"[0]<stderr>:oops\n"


def test_a_line_longer_than_any_buffer_arrives_whole():
    result = run("-np", "1", *python("print('x' * 20_000_000)"))
    assert result.stdout == b"[0]<stdout>:" + b"x" * 20_000_000 + b"\n"


def test_lines_from_many_ranks_and_both_streams_keep_whole_and_in_order():
    chatter = """
        for index in range(300):
            for stream in sys.stdout, sys.stderr:
                print(index, str(rank) * 5000, file=stream)
    """
    result = run("-np", "4", *TWO_HOSTS, *python(chatter), stderr=subprocess.STDOUT)
    for rank in range(4):
        expected = [f"{index} {str(rank) * 5000}".encode() for index in range(300)]
        assert lines_of(result.stdout, rank, "stdout") == expected
        assert lines_of(result.stdout, rank, "stderr") == expected


def test_a_timestamp_stands_directly_before_the_tag():
    result = run("-np", "1", "-prefix-timestamp", "echo", "hi")
    assert re.fullmatch(
        rb"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}\[0]<stdout>:hi\n", result.stdout
    )


def test_verbose_says_which_process_each_rank_is():
    result = run("-np", "1", "--verbose", *shell("echo $$"))
    assert b"rank 0 on localhost is process %s\n" % lines_of(result.stdout, 0)[0] in result.stdout


def test_unread_output_holds_the_rank_back_and_is_all_delivered_later():
    with started("-np", "1", *python(FLOOD)) as launcher:
        [(written, pid)] = hear_flood(launcher, 1)
        assert written < 8 << 20
        os.kill(pid, signal.SIGKILL)
        output, _ = launcher.communicate(timeout=HANG_GUARD)
    assert lines_of(output, 0) == [b"x" * 1023] * (written // 1024)


def test_unread_output_delays_neither_a_failure_nor_a_signal():
    with started("-np", "2", *python(FLOOD)) as launcher:
        (_, quiet), (_, loud) = hear_flood(launcher, 2)
        os.kill(quiet, signal.SIGKILL)
        read_until(launcher.stderr.fileno(), b"rank 1 on localhost was killed")
        assert survivors([loud]) == []
        launcher.terminate()
        assert launcher.wait(HANG_GUARD) == 128 + signal.SIGKILL


def test_a_non_blocking_stdout_loses_nothing():
    result = run("-np", "1", "seq", "200000", preexec_fn=lambda: os.set_blocking(1, False))
    assert lines_of(result.stdout, 0) == [b"%d" % number for number in range(1, 200001)]


def test_a_closed_pipe_ends_the_job():
    with started("-np", "2", *shell("exec yes $$")) as launcher:
        pids = hear_pids(launcher, 1)
        launcher.stdout.close()
        assert launcher.wait(HANG_GUARD) == 128 + signal.SIGPIPE
        assert "output was closed" in last_line(launcher.stderr.read())
        assert survivors(pids) == []


def test_a_full_disk_is_reported_once_and_the_job_goes_on():
    with open("/dev/full", "wb") as full:
        result = run("-np", "1", *shell("seq 500000; echo done >&2"), stdout=full)
    assert result.returncode == 1
    assert result.stderr.count(b"No space left on device") == 1
    assert lines_of(result.stderr, 0, "stderr") == [b"done"]


def test_the_job_runs_with_the_standard_streams_closed():
    result = run("-np", "2", *shell("cat; echo hi; exit 5"), preexec_fn=lambda: os.closerange(0, 3))
    assert result.returncode == 5


def test_input_goes_to_rank_0_alone(tmp_path):
    data = os.urandom(3_000_000)
    result = run("-np", "3", *TWO_HOSTS, *shell("cat > $HOROVOD_RANK"), input=data, cwd=tmp_path)
    assert result.returncode == 0
    assert [(tmp_path / str(rank)).read_bytes() for rank in range(3)] == [data, b"", b""]


@pytest.mark.parametrize("command", ["sleep 0.1", "exec <&-; sleep 0.1", "head -c 1 >/dev/null"])
def test_endless_input_that_nobody_reads_does_no_harm(command):
    with open("/dev/zero", "rb") as endless:
        assert run("-np", "1", *shell(command), stdin=endless).returncode == 0


def test_a_rank_cannot_prompt_on_the_terminal():
    master, terminal = pty.openpty()
    command = ["setsid", "--ctty", HOROVODRUN, "-np", "1", *shell("read -r line </dev/tty")]
    result = subprocess.run(
        command, stdin=terminal, capture_output=True, timeout=HANG_GUARD, check=False
    )
    os.close(master)
    os.close(terminal)
    assert b"/dev/tty: No such device" in result.stderr


def test_a_background_job_leaves_the_terminal_alone_until_it_is_in_the_foreground():
    script = """
        set -m
        "$0" -np 1 bash -c 'echo ready; read -r line; echo "rank got $line"' &
        echo "launcher $!."
        read -r line; echo "shell got $line"
        fg
    """
    master, terminal = pty.openpty()
    with subprocess.Popen(
        ["setsid", "--ctty", "bash", "-c", script, HOROVODRUN],
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
    ) as session:
        os.close(terminal)
        try:
            launcher = int(read_until(master, rb"(?s)\A(?=.*ready)(?=.*launcher (\d+)\.)")[1])
            assert eventually(lambda: process_field(launcher, "State") == "S")
            os.write(master, b"one\ntwo\n")
            read_until(master, rb"(?s)shell got one.*rank got two")
            assert session.wait(HANG_GUARD) == 0
        finally:
            os.close(master)  # The hang-up ends whatever still runs.
