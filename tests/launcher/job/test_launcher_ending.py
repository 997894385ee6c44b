"""How a job ends, and that nothing of it is left."""

import os
import signal
import subprocess

import pytest
from launcher_harness import (
    HANG_GUARD,
    TWO_HOSTS,
    eventually,
    hear,
    hear_pids,
    last_line,
    lines_of,
    process_field,
    python,
    run,
    shell,
    started,
    survivors,
)

# Prints the pids of a rank, of its child, and of a daemon that has left both its session and tree.
FAMILY = """
    sleep 300 & child=$!
    daemon=$(setsid sh -c 'echo $$; exec sleep 300 >&-' &)
    echo $$ $child $daemon
"""
WAITING_FAMILY = FAMILY + "exec sleep 300"
STUBBORN_FAMILY = "trap '' INT TERM" + WAITING_FAMILY

# Says which signals arrive, and ends on any but USR1 and USR2.
LISTENER = """
    heard = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    say(os.getppid())
    while True:
        name = signal.sigwait(heard).name
        say(name)
        if "USR" not in name:
            break
"""


def finish(launcher):
    output, errors = launcher.communicate(timeout=HANG_GUARD)
    return launcher.returncode, output, errors


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("exit 7", 7, "exited with status 7"),
        ("kill -KILL $$", 137, "was killed by signal 9 (SIGKILL)"),
    ],
)
def test_a_failed_rank_ends_the_rest_and_is_named_last(ending, status, words):
    script = f"[ $HOROVOD_RANK = 2 ] || exec sleep 300; printf 'last words' >&2; {ending}"
    result = run("-np", "4", *TWO_HOSTS, *shell(script))
    assert result.returncode == status
    assert result.stdout.decode().splitlines() == [
        f"Process 2 exit with status code {status}.",
        "Terminating remaining workers after failure of Process 2.",
    ]
    assert result.stderr.decode().splitlines() == [
        "[2]<stderr>:last words",
        "horovodrun: the job failed, because a process ended with non-zero status",
        "Process name: 2",
        f"Exit code: {status}",
        "horovodrun: the last error output of rank 2:",
        "    last words",
        f"horovodrun: rank 2 on 127.0.0.1 {words}",
    ]


def test_a_rank_that_succeeds_early_stops_nobody():
    script = "echo $$; [ $HOROVOD_RANK = 1 ] || cat"
    with started("-np", "2", *shell(script), stdin=subprocess.PIPE) as launcher:
        _, early = hear_pids(launcher, 2)
        assert eventually(lambda: process_field(early, "State") is None)
        output, _ = launcher.communicate(b"still here\n", timeout=HANG_GUARD)
    assert (launcher.returncode, output) == (0, b"[0]<stdout>:still here\n")


def test_processes_that_ignore_sigterm_are_killed_after_a_failure():
    with started("-np", "4", *TWO_HOSTS, *shell(STUBBORN_FAMILY)) as launcher:
        pids = hear_pids(launcher, 4)
        os.kill(pids[0], signal.SIGKILL)
        status, _, errors = finish(launcher)
        assert survivors(pids) == []
    assert status == 137
    assert b"killed ranks 1-3 after a grace period of 5 s" in errors.splitlines()[-2]


def test_a_killed_leftover_is_named_with_the_option_but_fails_no_job():
    result = run("-np", "1", "--grace-period", "0", *shell("trap '' TERM; sleep 300 &"))
    assert result.returncode == 0
    assert "killed the processes that ranks had left on localhost" in last_line(result.stderr)
    assert "raise --grace-period" in last_line(result.stderr)


def test_what_successful_ranks_leave_behind_is_ended():
    with started("-np", "2", *shell(FAMILY)) as launcher:
        pids = hear_pids(launcher, 2)
        assert finish(launcher)[0] == 0
        assert len(pids) == 6
        assert survivors(pids) == []


def test_a_program_may_finish_saving_after_its_wrapper_has_died():
    saver = """
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        wrapper = os.getppid()
        say("ready")
        signal.sigwait({signal.SIGTERM})
        while os.getppid() == wrapper:
            time.sleep(0.01)
        time.sleep(0.2)
        say("saved")
    """
    with started("-np", "1", *shell('"$@"; true'), "wrapper", *python(saver)) as launcher:
        hear(launcher, 1)
        launcher.terminate()
        assert lines_of(finish(launcher)[1], 0) == [b"saved"]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_that_ends_the_job_reaches_every_rank(name):
    with started(
        *("-np", "3", *TWO_HOSTS, *python(LISTENER)),
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as launcher:
        hear(launcher, 3)
        launcher.send_signal(signal.Signals[name])
        status, output, errors = finish(launcher)
    assert [lines_of(output, rank) for rank in range(3)] == [[name.encode()]] * 3
    assert status == 1
    assert name in last_line(errors)


def test_user_signals_are_passed_on_and_end_nothing():
    with started("-np", "2", *python(LISTENER)) as launcher:
        hear(launcher, 2)
        for number in signal.SIGUSR1, signal.SIGUSR2, signal.SIGUSR1:
            launcher.send_signal(number)
            assert hear(launcher, 2) == [(0, number.name), (1, number.name)]


def test_a_hang_up_under_nohup_and_a_sigterm_to_the_agent_end_nothing():
    with started("-np", "1", *python(LISTENER), wrapper=["nohup"]) as launcher:
        [agent] = hear_pids(launcher, 1)
        os.kill(agent, signal.SIGTERM)
        launcher.send_signal(signal.SIGHUP)
        launcher.send_signal(signal.SIGUSR1)
        assert hear(launcher, 1) == [(0, "SIGUSR1")]


def test_ctrl_z_suspends_the_ranks_with_the_launcher():
    def states():
        return {process_field(pid, "State") for pid in pids}

    def become_a_job():
        os.setpgrp()
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)

    with started(
        "-np", "2", *shell("echo $$; exec sleep 300"), preexec_fn=become_a_job
    ) as launcher:
        pids = [launcher.pid, *hear_pids(launcher, 2)]
        launcher.send_signal(signal.SIGTSTP)
        assert eventually(lambda: states() == {"T"})
        launcher.send_signal(signal.SIGCONT)
        assert eventually(lambda: states() == {"S"})


def test_no_process_survives_ctrl_c():
    script = "trap 'echo interrupted' INT" + FAMILY + "while true; do wait; sleep 1; done"
    with started("-np", "4", *TWO_HOSTS, *shell(script), start_new_session=True) as launcher:
        pids = hear_pids(launcher, 4)
        os.killpg(launcher.pid, signal.SIGINT)
        hear(launcher, 4)
        os.killpg(launcher.pid, signal.SIGINT)
        assert finish(launcher)[0] == 1
        assert survivors(pids) == []


def test_no_process_survives_a_killed_launcher():
    with started("-np", "4", *TWO_HOSTS, *shell(STUBBORN_FAMILY)) as launcher:
        pids = hear_pids(launcher, 4)
        agents = {int(process_field(rank, "PPid")) for rank in pids[::3]}
        keepers = {int(process_field(agent, "PPid")) for agent in agents}
        launcher.kill()
        assert eventually(lambda: not survivors([*pids, *agents, *keepers]))


def test_no_process_survives_a_killed_agent_and_its_host_is_named():
    with started("-np", "4", *TWO_HOSTS, *shell(WAITING_FAMILY)) as launcher:
        pids = hear_pids(launcher, 4)
        os.kill(int(process_field(pids[-3], "PPid")), signal.SIGKILL)
        status, _, errors = finish(launcher)
        assert survivors(pids) == []
    assert status == 1
    assert "agent on 127.0.0.1 failed: it was killed by signal 9" in last_line(errors)


def test_ranks_die_even_if_the_keeper_is_killed_with_the_agent():
    with started("-np", "2", *shell("echo $$; exec sleep 300")) as launcher:
        ranks = hear_pids(launcher, 2)
        agent = int(process_field(ranks[0], "PPid"))
        os.kill(int(process_field(agent, "PPid")), signal.SIGKILL)
        os.kill(agent, signal.SIGKILL)
        assert finish(launcher)[0] == 1
        assert eventually(lambda: not survivors(ranks))
