"""The connections to the launcher and to the rendezvous server outlast a cut link.

TCP retransmits after 0.2, 0.6, 1.4, 3, 6.2, 12.6, 25.4 and 51 seconds. Each limit here lies between
the end of its cut and the next of these times, so a job that only waits for TCP fails.
"""

import contextlib
import os
import signal
import time

import pytest
from exec_service import KUBECTL, exec_service
from lab import Cluster
from lab.host import HANG_GUARD, wait_until
from lab.network import cut, delayed_link, mend, unplug
from lab.slurm import start_slurm
from lab.ssh import remove_ssh_program
from rank_report import answers, one_job, program

LIMIT = 9
# The ranks print across the cut. Then they join again, which needs the rendezvous server.
WAITS = """
    init()
    open(f"ready-{os.getpid()}-{socket.gethostname()}", "w")
    while not os.path.exists("go"):
        print("tick", flush=True)
        time.sleep(0.1)
"""
JOINS_AGAIN = program(WAITS + "    shutdown(); init(); answer()")


@contextlib.contextmanager
def running(way, command, limit=LIMIT, hosts="h1,h2", delay=0):
    """Yield the two hosts and the job's processes, once both ranks have called init."""
    variables = {"HOROVOD_GLOO_TIMEOUT_SECONDS": str(limit)}
    with contextlib.ExitStack() as stack:
        h1, h2 = stack.enter_context(Cluster(2, wired=not delay, sshd="ssh" in way)).hosts
        if delay:
            stack.enter_context(delayed_link(h1, h2, delay))
        launcher = ["horovodrun", "-np", 2, "-H", hosts]
        if way == "libssh2":
            remove_ssh_program(h1)
        elif way == "srun":
            start_slurm([h1, h2])
            launcher = ["salloc", "--quiet", "-N2", *launcher]
        elif way == "call back":
            stack.enter_context(exec_service([h1, h2]))
            launcher += ["--rsh", f"{KUBECTL} exec {{host}} --"]
        if way == "no launcher":
            step = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
            starts = [
                host.started(*command, variables={**variables, **step, "SLURM_PROCID": str(rank)})
                for rank, host in enumerate([h1, h2])
            ]
        else:
            starts = [h1.started(*launcher, *command, variables=variables)]
        processes = [stack.enter_context(start) for start in starts]
        wait_until(lambda: len(list(h1.path(".").glob("ready-*"))) == 2, "the ranks")
        yield h1, h2, processes


@contextlib.contextmanager
def outage(h1, h2, seconds, kind="both ways"):
    end = time.monotonic() + seconds
    if kind == "unplugged":
        unplug(h2)
    if kind in ("both ways", "outward"):
        cut(h2, h1)
    if kind in ("both ways", "inward"):
        cut(h1, h2)
    yield
    time.sleep(max(0, end - time.monotonic()))
    mend(h1)
    mend(h2)


def output_of_success(processes):
    results = [process.communicate(timeout=HANG_GUARD) for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), results
    return b"".join(output for output, _ in results).decode()


def verdict_of(launcher):
    errors = launcher.communicate(timeout=HANG_GUARD)[1].decode()
    assert launcher.returncode == 1, errors
    return errors.splitlines()[-1]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("way", "kind", "hosts", "delay", "limit"),
    [
        ("ssh", "both ways", "h1,h2", 0.025, LIMIT),
        ("srun", "both ways", "h1,h2", 0, LIMIT),
        ("call back", "inward", "h1,h2", 0, LIMIT),
        ("no launcher", "outward", "h1,h2", 0, LIMIT),
        slow("ssh", "unplugged", "h1,h2", 0, LIMIT),
        slow("libssh2", "inward", "h2:2", 0, LIMIT),
        slow("libssh2", "both ways", "h1,h2", 0, 30),
        slow("ssh", "both ways", "h2:2", 0.025, 30),
        slow("srun", "outward", "h1,h2", 0, 30),
        slow("call back", "unplugged", "h1,h2", 0, 30),
        slow("no launcher", "both ways", "h1,h2", 0.025, 30),
    ],
)
def test_a_cut_2_seconds_shorter_than_the_limit_is_survived(way, kind, hosts, delay, limit):
    with running(way, JOINS_AGAIN, limit, hosts, delay) as (h1, h2, processes):
        with outage(h1, h2, limit - 2, kind):
            pass
        time.sleep(3)  # The limit passes.
        h1.write("go", "")
        places = ["h2", "h2"] if hosts == "h2:2" else ["h1", "h2"]
        assert answers(output_of_success(processes)) == one_job(*places)


@pytest.mark.parametrize(
    ("way", "has_left"),
    [("ssh", False), ("libssh2", True), slow("srun", True), slow("call back", True)],
)
def test_ranks_that_finish_during_a_cut_have_not_failed(way, has_left):
    body = WAITS.replace("init()", "init(); shutdown()") if has_left else WAITS
    with running(way, program(body + "    print('done')")) as (h1, h2, processes):
        with outage(h1, h2, LIMIT - 2):
            h1.write("go", "")
        assert output_of_success(processes).count(":done") == 2


@pytest.mark.parametrize("excess", [1, slow(-0.25), slow(0), slow(0.25), slow(0.5)])
def test_a_longer_cut_is_blamed_on_the_link_even_if_that_is_mended(excess):
    with running("ssh", JOINS_AGAIN, limit=4) as (h1, h2, [launcher]):
        with outage(h1, h2, 4 + excess):
            pass
        time.sleep(2)
        h1.write("go", "")
        if launcher.wait(HANG_GUARD) != 0 or excess >= 1:  # Near the limit, the job may survive.
            assert "the link to it is cut" in verdict_of(launcher)


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("hvd-agent", "the agent on h2 failed: it has not answered"),
        slow("python", "rank 1 on h2 has not answered"),
    ],
)
def test_a_process_that_freezes_just_after_a_cut_is_still_blamed(name, verdict):
    with running("libssh2", JOINS_AGAIN, limit=6) as (h1, h2, [launcher]):
        with outage(h1, h2, 4):
            pass
        time.sleep(1.5)
        [victim] = [process for process in h2.processes() if process.name == name]
        os.kill(victim.pid, signal.SIGSTOP)
        assert verdict in verdict_of(launcher)
