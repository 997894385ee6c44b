"""What a rank is started with."""

import ast
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
from launcher_harness import (
    TWO_HOSTS,
    hear,
    hear_pids,
    last_line,
    lines_of,
    process_field,
    python,
    run,
    shell,
    started,
)


def environments(*arguments, count, **options):
    result = run("-np", str(count), *arguments, *python("say(dict(os.environ))"), **options)
    assert result.returncode == 0, result.stderr
    return [ast.literal_eval(lines_of(result.stdout, rank)[0].decode()) for rank in range(count)]


def test_ranks_learn_their_place_on_two_hosts():
    names = ["HOSTNAME", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"]
    ranks = environments(*TWO_HOSTS, count=3, env={**os.environ, "HOROVOD_RANK": "9"})
    assert [" ".join(rank[f"HOROVOD_{name}"] for name in names) for rank in ranks] == [
        "localhost 0 3 0 2 0 2",
        "localhost 1 3 1 2 0 1",
        "127.0.0.1 2 3 0 1 1 2",
    ]


def test_ranks_share_a_secret_that_is_new_for_each_job():
    first, second = environments(count=2)
    assert first["HOROVOD_SECRET"] == second["HOROVOD_SECRET"]
    assert first["HOROVOD_SECRET"] != environments(count=1)[0]["HOROVOD_SECRET"]


def test_the_rendezvous_server_listens_where_ranks_are_told():
    connect = """
        import socket
        host, port = (os.environ["HOROVOD_GLOO_RENDEZVOUS_" + part] for part in ("ADDR", "PORT"))
        say(socket.create_connection((host, int(port))).getpeername()[0])
    """
    assert run("-np", "1", *python(connect)).stdout == b"[0]<stdout>:127.0.0.1\n"


def test_a_job_on_one_machine_uses_loopback_unless_an_interface_is_named():
    names = ["HOROVOD_GLOO_IFACE", "NCCL_SOCKET_IFNAME"]
    unset = {name: value for name, value in os.environ.items() if name not in names}
    [rank] = environments(count=1, env=unset)
    assert [rank[name] for name in names] == ["lo", "lo"]
    [rank] = environments("--network-interface", "ib0", count=1, env=unset)
    assert rank["HOROVOD_GLOO_IFACE"] == "ib0"


def test_options_and_assignments_become_variables():
    [rank] = environments("--fusion-threshold-mb", "2", "A=b c", count=1)
    assert rank["HOROVOD_FUSION_THRESHOLD"] == "2097152"
    assert rank["A"] == "b c"
    assert rank["PYTHONUNBUFFERED"] == "1"


def test_the_thread_count_follows_the_affinity_mask():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    one_core = {min(os.sched_getaffinity(0))}
    [rank] = environments(
        count=1, env=environment, preexec_fn=lambda: os.sched_setaffinity(0, one_core)
    )
    assert rank["OMP_NUM_THREADS"] == "1"


def test_arguments_environment_and_directory_arrive_byte_for_byte(tmp_path):
    words = [b"", b"a b", b"$HOME `id` *", b"'\"\\\n", b"\xff\xfe", b"-np", b"--", b"x" * 100_000]
    variables = {b"BASH_FUNC_f%%": b"() { :\n}", b"ODD": b" \xff=\r", b"EMPTY": b""}
    directory = tmp_path / "my runs"
    directory.mkdir()
    show = "say(([*map(os.fsencode, sys.argv[1:])], dict(os.environb), os.getcwd()))"
    result = run("-np", "1", *python(show), *words, env={**os.environb, **variables}, cwd=directory)
    arguments, environment, cwd = ast.literal_eval(lines_of(result.stdout, 0)[0].decode())
    assert arguments == words
    assert variables.items() <= environment.items()
    assert cwd == str(directory)


def test_each_host_has_an_agent_whose_arguments_give_nothing_away():
    with started("-np", "4", *TWO_HOSTS, *shell("echo $PPID; exec sleep 300")) as launcher:
        agents = hear_pids(launcher, 4)
        assert agents[0] == agents[1] != agents[2] == agents[3]
        assert process_field(agents[0], "Name") == "hvd-agent"
        assert Path(f"/proc/{agents[0]}/cmdline").read_bytes() == b"hvd-agent\0--run-as-agent\0"


def test_ranks_inherit_no_blocked_or_ignored_signal():
    def spoil_signals():
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM, signal.SIGTERM})
        for number in signal.SIGCHLD, signal.SIGINT, signal.SIGWINCH:
            signal.signal(number, signal.SIG_IGN)

    result = run("-np", "1", "cat", "/proc/self/status", preexec_fn=spoil_signals)
    status = dict(line.split(b":", 1) for line in lines_of(result.stdout, 0))
    standard_signals = (1 << 31) - 1  # glibc lets nobody reset the two that follow.
    assert result.returncode == 0
    assert int(status[b"SigBlk"], 16) == 0
    assert int(status[b"SigIgn"], 16) & standard_signals == 0


def test_ranks_inherit_only_the_standard_descriptors():
    with open(os.devnull) as extra:
        result = run("-np", "3", *shell("ls /proc/$$/fd; true"), pass_fds=[extra.fileno()])
    assert [lines_of(result.stdout, rank) for rank in range(3)] == [[b"0", b"1", b"2"]] * 3


def test_a_low_soft_limit_on_open_files_holds_for_ranks_but_not_for_their_agent():
    limit = (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    with started(
        *("-np", "40", *shell("ulimit -n")),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, limit),
    ) as launcher:
        assert hear(launcher, 40) == [(rank, "32") for rank in range(40)]


def test_an_agent_that_runs_out_of_descriptors_says_so():
    result = run(
        *("-np", "40", "sleep", "300"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48)),
    )
    assert result.returncode == 1
    assert "agent on localhost" in last_line(result.stderr)
    assert "Too many open files" in last_line(result.stderr)


def test_the_command_is_sought_on_an_assigned_path(tmp_path):
    (tmp_path / "only-here").symlink_to(sys.executable)
    result = run("-np", "1", f"PATH={tmp_path}", "only-here", "-c", "print('found')")
    assert result.stdout == b"[0]<stdout>:found\n"


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("no-such-program", 127, "command not found"),
        ("python train.py", 127, "drop the quotes"),
        ("./not-executable", 126, "Permission denied"),
        ("./windows-script", 127, "check the interpreter"),
    ],
)
def test_a_command_that_cannot_start_is_explained(tmp_path, command, status, cause):
    (tmp_path / "not-executable").touch()
    (tmp_path / "windows-script").write_bytes(b"#!/bin/sh\r\n")
    (tmp_path / "windows-script").chmod(0o755)
    result = run("-np", "2", command, cwd=tmp_path)
    assert result.returncode == status
    assert f"'{command}'" in last_line(result.stderr)
    assert cause in last_line(result.stderr)
