"""`horovodrun --status` shows what each rank of a running job is doing."""

import contextlib
import json
import os
import signal

import pytest
from launcher_harness import TWO_HOSTS, eventually, hear_pids, run, shell, started
from own_job import python

# Rank 2 is the one that the others wait for.
STRAGGLER = """
    def load_batch():
        time.sleep(300)

    init()
    allgather_object(0, name="first")
    print(os.getpid())
    if rank() == 2:
        load_batch()
    allgather_object(0, name='say "hi"\\n\\x1b[2J')
"""


def status_of(launcher, *options):
    result = run("--status", "--pid", str(launcher.pid), *options)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode()


def await_states(launcher, states):
    def has_them():
        (seen["job"],) = json.loads(status_of(launcher, "--json"))["jobs"]
        return [rank["state"] for rank in seen["job"]["ranks"]] == states

    seen = {}
    assert eventually(has_them), seen
    return seen["job"]


@pytest.fixture(scope="module")
def straggling():
    with started("-np", "3", *TWO_HOSTS, *python(STRAGGLER)) as launcher:
        pids = hear_pids(launcher, 3)
        assert eventually(lambda: "wait most" in status_of(launcher))
        yield launcher, pids


def test_json_gives_each_rank_and_whom_it_waits_for(straggling):
    launcher, pids = straggling
    job = await_states(launcher, ["waiting", "waiting", "working"])
    assert (job["pid"], job["command"]) == (launcher.pid, python(STRAGGLER))
    assert (job["most_awaited_rank"], job["deadlock"]) == (2, None)
    assert [(rank["rank"], rank["host"], rank["pid"]) for rank in job["ranks"]] == list(
        zip(range(3), ["localhost", "localhost", "127.0.0.1"], pids)
    )
    for rank in job["ranks"]:
        assert rank["last_operations"] == ["ALLGATHER 'allgather_object.first'"]
        waits = [(wait["operation"], wait["missing_ranks"]) for wait in rank["waiting_on"]]
        second = "ALLGATHER 'allgather_object.say \"hi\"\n\x1b[2J'"
        assert waits == ([] if rank["rank"] == 2 else [(second, [2])])


def test_the_table_has_a_line_for_each_rank_whatever_the_names_hold(straggling):
    launcher, pids = straggling
    await_states(launcher, ["waiting", "waiting", "working"])
    _, head, *rows, summary = status_of(launcher).splitlines()
    assert head.split()[:4] == ["RANK", "HOST", "PID", "STATE"]
    assert [row.split()[2] for row in rows] == list(map(str, pids))
    assert r'say "hi"\x0a\x1b[2J' in rows[0]
    assert rows[0].endswith("for rank 2")
    assert summary.startswith("The others wait most for rank 2 on 127.0.0.1")


def test_stacks_show_where_the_odd_rank_is(straggling):
    launcher, _ = straggling
    await_states(launcher, ["waiting", "waiting", "working"])
    _, waiting, odd = status_of(launcher, "--stacks").split("\nStacks of ")
    assert waiting.startswith("ranks 0-1:")
    assert "in allgather_object" in waiting
    assert odd.startswith("rank 2:")
    assert "in load_batch" in odd


def test_ranks_before_init_and_after_their_end_have_states_too():
    program = python("""
        print(os.getpid())
        number = os.environ["HOROVOD_RANK"]
        if number == "0":
            init()
        time.sleep(300)
    """)
    with started("-np", "3", *program) as launcher:
        os.kill(hear_pids(launcher, 3)[2], signal.SIGSTOP)
        await_states(launcher, ["init", "starting", "stopped"])
    with started("-np", "2", *shell("echo $$; [ $HOROVOD_RANK = 0 ] || sleep 300")) as launcher:
        hear_pids(launcher, 2)
        await_states(launcher, ["exited", "starting"])


def test_a_deadlock_shows_at_once():
    program = python("init(); print(os.getpid()); allgather_object(0, name=str(rank()))")
    with started("-np", "2", *program) as launcher:
        hear_pids(launcher, 2)
        assert eventually(lambda: "nothing can match" in status_of(launcher))


def test_all_jobs_are_shown_unless_one_is_picked():
    with contextlib.ExitStack() as stack:
        command = "-np", "1", *shell("echo $$; exec sleep 300")
        launchers = [stack.enter_context(started(*command)) for _ in range(2)]
        for launcher in launchers:
            hear_pids(launcher, 1)
        shown = {job["pid"] for job in json.loads(run("--status", "--json").stdout)["jobs"]}
        assert shown >= {launcher.pid for launcher in launchers}
    result = run("--status", "--pid", str(os.getpid()))
    assert result.returncode == 1
    assert f"no job {os.getpid()}" in result.stderr.decode()
