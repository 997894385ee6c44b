"""The first connections, which `init` makes, outlast a cut link too.

Linux repeats a lost SYN after 7 seconds, and then not before 11. So with a limit of 10 seconds, a
job that only waits for TCP fails.
"""

import contextlib
import time

import pytest
from lab import Cluster
from lab.host import HANG_GUARD, wait_until
from lab.network import cut, mend, unplug
from rank_report import answers, one_job, program

INIT_ON_CUE = program("""
    open(f"ready-{socket.gethostname()}", "w")
    while not os.path.exists("go"):
        time.sleep(0.01)
    init()
    answer()
""")


def step_of(rank, **variables):
    """The variables of one of two ranks that srun has started."""
    step = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    return {**step, "SLURM_PROCID": str(rank), **variables}


def answers_across_cut(hosts, processes, rank_count, harm, seconds):
    home = hosts[0].path(".")
    wait_until(lambda: len(list(home.glob("ready-*"))) == rank_count, "the ranks")
    end = time.monotonic() + seconds
    harm(*hosts)
    hosts[0].write("go", "")
    time.sleep(max(0, end - time.monotonic()))
    for host in hosts:
        mend(host)
    results = [process.communicate(timeout=HANG_GUARD) for process in processes]
    errors = b"".join(text for _, text in results).decode()
    assert [process.returncode for process in processes] == [0] * len(processes), errors
    return answers(b"".join(text for text, _ in results).decode())


def launch_across_cut(cluster, harm, limit, *options, ranks=("h1", "h2", "h3")):
    command = ["horovodrun", "-np", len(ranks), "-H", ",".join(ranks), *options]
    with cluster.hosts[0].started(*command, "--gloo-timeout-seconds", limit, *INIT_ON_CUE) as job:
        found = answers_across_cut(cluster.hosts, [job], len(ranks), harm, limit - 2)
    assert found == one_job(*ranks)


def between_peers(h1, h2, h3):
    cut(h2, h3)


def within_handshake(h1, h2, h3):
    cut(h2, h3, only="meta length > 100")


def after_handshake(h1, h2, h3):
    """The handshake with the rendezvous server takes two packets. The next opens the channel."""
    cut(h2, h1, only="tcp dport != 22 meta length > 64 numgen inc mod 1000000 >= 2")


def from_launcher(h1, h2, h3):
    cut(h1, h2)


def unplugged(h1, h2, h3):
    unplug(h2)


def reported(h1, h2, h3):
    cut(h2, h3, is_reported=True)


def within_speed_probe(h1, h2, h3):
    cut(h2, h3, only="quota over 200 kbytes")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("harm", "limit"),
    [
        (between_peers, 10),
        (within_handshake, 10),
        (after_handshake, 5),
        (unplugged, 4),
        (reported, 4),
        slow(from_launcher, 10),
        slow(between_peers, 30),
        slow(within_handshake, 30),
        slow(unplugged, 30),
    ],
)
def test_ranks_that_call_init_during_a_cut_wait_for_its_end(harm, limit):
    with Cluster(3) as cluster:
        launch_across_cut(cluster, harm, limit)


@pytest.mark.slow
@pytest.mark.parametrize("count", range(1, 25))
@pytest.mark.parametrize(("sender", "receiver"), [(0, 1), (1, 0), (1, 2), (2, 1)])
def test_a_cut_may_begin_after_any_packet(sender, receiver, count):
    def harm(*hosts):
        cut(hosts[sender], hosts[receiver], only=f"numgen inc mod 1000000 >= {count}")

    with Cluster(3) as cluster:
        launch_across_cut(cluster, harm, 10)


@pytest.mark.parametrize(("harm", "limit"), [(reported, 4), (within_speed_probe, 10)])
def test_a_network_that_joins_only_some_hosts_does_not_end_the_wait(harm, limit):
    with Cluster(3) as cluster:
        cluster.connect(["ib0", "ib0"], hosts=cluster.hosts[1:])
        launch_across_cut(cluster, harm, limit)


def test_a_named_interface_that_is_down_is_waited_for():
    with Cluster(3, wired=False) as cluster:
        cluster.connect(["eth0", "admin0", "admin0"])
        cluster.connect(["eth0"] * 2, hosts=cluster.hosts[1:])
        launch_across_cut(cluster, unplugged, 4, "--network-interface", "eth0", ranks=("h2", "h3"))


def test_rank_0_may_start_its_server_while_unplugged():
    with Cluster(2, sshd=False) as cluster, contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(host.started(*INIT_ON_CUE, variables=step_of(rank)))
            for rank, host in enumerate(cluster.hosts)
        ]
        found = answers_across_cut(cluster.hosts, ranks, 2, lambda h1, h2: unplug(h1), 2)
    assert found == one_job("h1", "h2")


def test_the_address_of_an_earlier_run_on_a_lost_host_is_given_up():
    """With this silence limit, a rank that waited for the lost host would outlast the test."""
    patient = {"HOROVOD_GLOO_TIMEOUT_SECONDS": str(10 * HANG_GUARD)}
    with Cluster(3, sshd=False) as cluster:
        h1, h2, h3 = cluster.hosts
        with h1.started(*program(), variables=step_of(0)):
            wait_until(lambda: list(h1.path(".").glob(".horovod/rendezvous/job-" + "?" * 32)), "it")
        unplug(h1)
        with h2.started(*program(), variables=step_of(1, **patient)) as early:
            time.sleep(1.5)
            output = h3.check(*program(), variables=step_of(0, **patient))
            output += early.communicate(timeout=HANG_GUARD)[0].decode()
    assert answers(output) == one_job("h3", "h2")


def test_a_missing_route_to_rank_0_is_named_at_the_start_timeout():
    variables = {
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": "10.77.5.1",
        "HOROVOD_GLOO_RENDEZVOUS_PORT": "29400",
        "HOROVOD_SECRET": "x" * 32,
        "HOROVOD_START_TIMEOUT": "2",
    }
    with Cluster(1, sshd=False) as cluster:
        result = cluster.hosts[0].run(*program(), variables=step_of(1, **variables))
    assert "rank 0 did not answer within 2 s" in result.stderr
    assert "Network is unreachable" in result.stderr
