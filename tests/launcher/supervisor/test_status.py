"""`horovodrun --status` shows what each rank of a running job is doing."""

import contextlib
import json
import os
import re
import signal
import time

import pytest
from launcher_harness import TWO_HOSTS, eventually, hear_pids, read_until, run, shell, started
from own_job import clean_environment, python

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
    _, _, head, *rows, summary = status_of(launcher).splitlines()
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


def test_a_straggler_shows_in_the_shares_and_is_named_once():
    program = python("""
        from horovod import _native
        init()
        print(os.getpid())
        while True:
            time.sleep(0.1 * (rank() == 1))
            barrier()
            _native.report_step(None)
    """)
    with started("-np", "3", "--stall-check-warning-time-seconds", "3", *program) as launcher:
        named = read_until(launcher.stderr.fileno(), rb"WARNING: (.*) is a straggler: .*\n")[1]
        (job,) = json.loads(status_of(launcher, "--json"))["jobs"]
        rates, head, *_ = status_of(launcher).splitlines()[-6:]
        time.sleep(1.5)
        launcher.terminate()
        assert b"straggler" not in launcher.stderr.read()
    assert named == b"rank 1 on localhost"
    shares = [rank["time_shares"] for rank in job["ranks"]]
    assert [max(each, key=each.get) for each in shares] == ["waiting", "computing", "waiting"]
    assert [sum(each.values()) for each in shares] == pytest.approx([1, 1, 1])
    assert 0 < job["steps_per_second"] < 11
    assert job["steps_per_second"] == pytest.approx(job["operations_per_second"], rel=0.2)
    assert re.fullmatch(r"[\d.]+ steps and [\d.]+ operations a second", rates)
    assert head.split()[4:7] == ["COMPUTE", "WAIT", "TRANSFER"]


def test_a_job_is_picked_by_the_id_of_its_scheduler(tmp_path):
    def ids(wanted):
        result = run("--status", "--json", "--job", wanted, env=environment)
        return [job["id"] for job in json.loads(result.stdout)["jobs"]]

    environment = clean_environment(HOROVOD_STATUS_DIR="none")
    (tmp_path / "nodes").write_text("localhost\n")
    in_pbs = {**environment, "PBS_JOBID": "41.server", "PBS_NODEFILE": str(tmp_path / "nodes")}
    command = "-np", "1", *shell("echo $$; exec sleep 300")
    with started(*command, env=in_pbs) as scheduled, started(*command, env=environment) as plain:
        hear_pids(scheduled, 1), hear_pids(plain, 1)
        assert ids("41") == ids("41.server") == ["41.server"]
        assert ids(str(plain.pid)) == [str(plain.pid)]
        assert ids("4") == []


def test_watching_prints_one_answer_after_another_also_once_the_job_has_ended():
    with started("-np", "1", *shell("echo $$; exec sleep 300")) as launcher:
        hear_pids(launcher, 1)
        with started("--status", "--watch", "--json", f"--pid={launcher.pid}") as watch:
            assert len(json.loads(watch.stdout.readline())["jobs"]) == 1
            launcher.kill()
            assert eventually(lambda: json.loads(watch.stdout.readline()) == {"jobs": []})
            watch.terminate()
            assert watch.wait(60) == -signal.SIGTERM


def test_two_optimizers_of_pytorch_that_take_turns_count_as_one_step():
    program = python("""
        import torch, horovod.torch as hvd
        init()
        weights = {name: torch.ones(1, requires_grad=True) for name in ("generator", "critic")}
        optimizers = [
            hvd.DistributedOptimizer(torch.optim.SGD([weight], 0.1), [(name, weight)])
            for name, weight in weights.items()
        ]
        for _ in range(20):
            for weight, optimizer in zip(weights.values(), optimizers):
                optimizer.zero_grad()
                weight.sum().backward()
                optimizer.step()
        allgather_object(0, name="last")
        print(os.getpid())
        time.sleep(300)
    """)

    def count_steps():
        (job,) = json.loads(status_of(launcher, "--json"))["jobs"]
        (rank,) = job["ranks"]
        if not any("last" in name for name in rank["last_operations"]):
            return None
        return rank["finished_operations"] * job["steps_per_second"] / job["operations_per_second"]

    with started("-np", "1", *program) as launcher:
        hear_pids(launcher, 1)
        assert eventually(count_steps)
        assert count_steps() == pytest.approx(20)
