"""A rank on another host can be debugged, with pdb or gdb, for longer than the timeout."""

import os
import subprocess
import time

import pytest
from doc_snippets import snippets
from lab.host import HANG_GUARD
from launcher_harness import read_until
from rank_report import answers, one_job, program

TIMEOUT = 3
BY_SSH = "horovodrun", "-np", 2, "-H", "h1,h2"
BY_SRUN = "salloc", "--quiet", "-N2", "horovodrun"
STOPS = program("""
    init()
    if rank() == 1:
        note = "unchanged"
        breakpoint()
    answer(note if rank() == 1 else "changed")
""")


def converse(host, *command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(**host.command(*command), **pipes, bufsize=0)


@pytest.mark.parametrize(("hosts", "launch"), [("two_hosts", BY_SSH), ("slurm_nodes", BY_SRUN)])
def test_pdb_on_a_remote_rank_prompts_and_takes_commands(request, hosts, launch):
    h1 = request.getfixturevalue(hosts)[0]
    with converse(h1, *launch, "--stdin", 1, *STOPS) as job:
        read_until(job.stdout.fileno(), rb"\[1]<stdout>:\(Pdb\) ")
        output, errors = job.communicate(b"note = 'changed'\ncontinue\n", timeout=HANG_GUARD)
    assert answers(output.decode()) == one_job("h1", "h2", note="changed"), errors
    assert (job.returncode, errors) == (0, b"")


def test_a_remote_rank_without_input_names_the_option(two_hosts):
    result = two_hosts[0].run(*BY_SSH, *STOPS)
    assert result.returncode == 1
    hint = "rank 1 on h2 has entered a debugger, but gets no input. Pass --stdin 1"
    assert hint in result.stderr.splitlines()[-2]


def test_a_remote_rank_that_runs_under_gdb_is_waited_for(two_hosts):
    h1 = two_hosts[0]
    h1.write("debug.sh", snippets("guides/debugging.md", "bash")[0])
    traps = program("""
        import signal
        init()
        sum_of_ranks()
        if rank() == 1:
            signal.raise_signal(signal.SIGTRAP)
        answer()
    """)
    options = "--stdin", 1, "--gloo-timeout-seconds", TIMEOUT
    with converse(h1, *BY_SSH, *options, "sh", "debug.sh", *traps) as job:
        read_until(job.stdout.fileno(), rb"\[1]<stdout>:\(gdb\) ")
        read_until(job.stderr.fileno(), b"rank 1 on h2 is held by a debugger")
        time.sleep(TIMEOUT + 1)
        os.write(job.stdin.fileno(), b"continue\n")
        output, errors = job.communicate(timeout=HANG_GUARD)
    assert answers(output.decode()) == one_job("h1", "h2"), errors
    assert job.returncode == 0
