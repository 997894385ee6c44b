"""Debuggers, prompts and progress bars, on this machine."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import time

import pytest
from doc_snippets import snippets
from launcher_harness import (
    HANG_GUARD,
    HOROVODRUN,
    TWO_HOSTS,
    hear_pids,
    lines_of,
    python,
    read_until,
    run,
    shell,
    started,
)


@contextlib.contextmanager
def on_a_terminal(*arguments):
    """Yields the launcher, and the descriptor of its keyboard and screen."""
    master, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    with subprocess.Popen(["setsid", "--ctty", HOROVODRUN, *arguments], **streams) as launcher:
        os.close(terminal)
        try:
            yield launcher, master
        finally:
            os.close(master)  # The hang-up ends whatever still runs.


@pytest.mark.parametrize(
    "hosts", [TWO_HOSTS, ["--host-discovery-script=echo localhost:3"]], ids=["static", "elastic"]
)
def test_input_goes_to_the_chosen_rank_alone(tmp_path, hosts):
    data = os.urandom(300_000)
    command = shell("cat > $HOROVOD_RANK")
    result = run("-np", "3", *hosts, "--stdin", "2", *command, input=data, cwd=tmp_path)
    assert result.returncode == 0
    assert [(tmp_path / str(rank)).read_bytes() for rank in range(3)] == [b"", b"", data]


@pytest.mark.parametrize(
    "size", [["-np=2"], ["-np=3", "--min-np=1", "--max-np=2", *TWO_HOSTS]], ids=["np", "max-np"]
)
def test_a_rank_that_does_not_exist_is_refused(size):
    result = run(*size, "--stdin=2", "true")
    assert result.returncode == 2
    assert b"--stdin 2 names no rank: the last that the job starts with is 1" in result.stderr


def test_pdb_on_a_terminal_prompts_and_every_answer_has_its_tag():
    debugged = python("if rank == 1: breakpoint()\nsay('done')")
    with on_a_terminal("-np", "2", "--stdin", "1", *debugged) as (launcher, terminal):
        read_until(terminal, rb"(?s)\A(?=.*\[0]<stdout>:done\r\n).*\[1]<stdout>:\(Pdb\) ")
        os.write(terminal, b"p rank + 41\n")
        screen = read_until(terminal, rb"(?s).*\(Pdb\) ")[0]
        assert screen == b"p rank + 41\r\n[1]<stdout>:42\r\n[1]<stdout>:(Pdb) "
        os.write(terminal, b"continue\n")
        read_until(terminal, rb"continue\r\n\[1]<stdout>:done\r\n")
        assert launcher.wait(HANG_GUARD) == 0


def test_the_manuals_example_stops_on_rank_1(tmp_path):
    (tmp_path / "train.py").write_text(snippets("guides/debugging.md", "python")[0])
    _, *options, _, script = snippets("guides/debugging.md", "sh")[0].split()
    result = run(*options, sys.executable, script, input=b"p hvd.rank()\nc\n", cwd=tmp_path)
    assert result.returncode == 0
    assert b"(Pdb) 1" in lines_of(result.stdout, 1)


def test_a_log_keeps_slowly_written_lines_whole():
    slow = python("print('loading', end=' '); time.sleep(0.2 + rank / 10); print(rank)")
    output = run("-np", "2", *slow).stdout
    assert [lines_of(output, rank) for rank in range(2)] == [[b"loading 0"], [b"loading 1"]]


def test_tqdm_shows_each_update_before_the_next():
    bar = """if True:
        import sys, tqdm
        with tqdm.tqdm(total=2, mininterval=0) as bar:
            while sys.stdin.readline():
                bar.update()
    """
    with started("-np", "1", sys.executable, "-c", bar, stdin=subprocess.PIPE) as launcher:
        for done in range(2):
            read_until(launcher.stderr.fileno(), rb"\r\[0]<stderr>:[^\r]* %d/2 " % done)
            launcher.stdin.write(b"\n")
        errors = launcher.communicate(timeout=HANG_GUARD)[1]
    assert re.search(rb"\r\[0]<stderr>:100%[^\r]* 2/2 [^\r]*\n\Z", errors)


def test_a_rank_is_waited_for_while_gdb_is_attached_and_no_stall_is_counted(tmp_path):
    ranks = """if True:
        import os, sys, time
        import horovod.numpy as hvd
        hvd.init()
        print(os.getpid())
        while not hvd.broadcast_object(os.path.exists(sys.argv[1])):
            time.sleep(0.01)
    """
    limits = "--gloo-timeout-seconds=3", "--stall-check-warning-time-seconds=3"
    with started("-np", "2", *limits, sys.executable, "-c", ranks, tmp_path / "end") as launcher:
        attach = ["gdb", "--quiet", "--readnever", f"--pid={hear_pids(launcher, 2)[1]}"]
        with subprocess.Popen(attach, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL):
            read_until(launcher.stderr.fileno(), b"rank 1 on localhost is held by a debugger.*\n")
            time.sleep(4)
        (tmp_path / "end").touch()
        errors = launcher.communicate(timeout=HANG_GUARD)[1]
    assert (launcher.returncode, errors) == (0, b"")
