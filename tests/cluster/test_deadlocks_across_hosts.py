"""A deadlock gives its allocation back, and a job that is only suspended or slow keeps it."""

import os
import signal
import time

from lab.host import wait_until
from lab.network import limit_rate
from rank_report import answers, one_job, program, source

LIMIT = {"HOROVOD_DEADLOCK_SHUTDOWN_TIME_SECONDS": "2"}
DEADLOCK = """
    from horovod.common.objects import allgather_object

    def log_metric():
        allgather_object(0, name="metric")

    init()
    log_metric() if rank() == 0 else sum_of_ranks()
"""


def test_a_deadlocked_slurm_job_fails_with_the_stacks_of_both_nodes(slurm_nodes):
    h1 = slurm_nodes[0]
    h1.write("deadlock.py", source(DEADLOCK))
    options = "--parsable", "--nodes=2", "--output=deadlock.log"
    wrap = "--wrap=horovodrun -np 2 python deadlock.py"
    job = h1.check("sbatch", *options, wrap, variables=LIMIT).strip()
    wait_until(lambda: "JobState=FAILED" in h1.check("scontrol", "show", "job", job), "its end")
    log = h1.path("deadlock.log").read_text()
    report, first, second = log.split("\nStacks of ")
    assert "this is a deadlock" in report
    assert "in log_metric" in first
    assert "in sum_of_ranks" in second
    assert "the job was deadlocked for 2 s" in log.splitlines()[-1]
    wait_until(lambda: not any(host.processes() for host in slurm_nodes), "its processes to end")


def test_the_time_for_which_a_rank_is_stopped_does_not_count(two_hosts):
    h1, h2 = two_hosts
    body = DEADLOCK.replace("init()", "init(); print(flush=True)")
    variables = {"HOROVOD_DEADLOCK_SHUTDOWN_TIME_SECONDS": "4"}
    command = "horovodrun", "-np", 2, "-H", "h1,h2", *program(body)
    with h1.started(*command, variables=variables) as launcher:
        launcher.stdout.readline()
        wait_until(lambda: "nothing can match" in h1.check("horovodrun", "--status"), "a deadlock")
        (rank,) = (each.pid for each in h2.processes() if each.name.startswith("python"))
        os.kill(rank, signal.SIGSTOP)
        time.sleep(5)
        has_ended = launcher.poll() is not None
        os.kill(rank, signal.SIGCONT)
        _, errors = launcher.communicate(timeout=60)
    assert not has_ended
    assert b"the job was deadlocked for 4 s" in errors


def test_a_long_message_is_no_deadlock(two_hosts):
    """Rank 1 waits for the second message, and rank 0 for rank 1, while the first one crawls."""
    h1 = two_hosts[0]
    body = """
        from horovod.common.objects import as_buffer
        init()
        long, short = (as_buffer(array.array("B", [1]) * count) for count in (12_000_000, 1))
        if rank() == 0:
            _native.send((long,), tuple, "", "long", 0, 1)
            _native.send((short,), tuple, "", "short", 0, 1)
        else:
            _native.recv((short,), None, "", "short", 0, 0)
        answer()
    """
    limit_rate(h1, "16mbit")
    try:
        variables = {"HOROVOD_DEADLOCK_SHUTDOWN_TIME_SECONDS": "3"}
        output = h1.check(
            "horovodrun", "-np", 2, "-H", "h1,h2", *program(body), variables=variables
        )
    finally:
        h1.administer("tc qdisc del dev eth0 root")
    assert answers(output) == one_job("h1", "h2")
