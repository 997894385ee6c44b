"""`horovodrun --status` on a login node finds its user's jobs on other hosts, and only those."""

import contextlib
import json
import os
import re
import signal
import stat

import pytest
from lab import HOME, Cluster
from lab.host import OTHER_UID, wait_until
from lab.network import limit_rate
from lab.slurm import start_slurm
from rank_report import program, source

REGISTRY = ".horovod/jobs"
IDLE = ("sh", "-c", "echo; exec sleep 300")
# Rank 1 is the straggler.
TRAIN = """
    def load_batch():
        time.sleep(0.2 * (rank() == 1))

    init()
    while True:
        load_batch()
        sum_of_ranks()
        _native.report_step(None)
"""


@pytest.fixture(scope="module")
def cluster():
    with Cluster(3) as started:
        start_slurm(started.hosts[1:])
        yield started.hosts


@pytest.fixture
def hosts(cluster):
    """The login node, and two nodes of Slurm."""
    yield cluster
    cluster[0].administer(f"rm -rf {HOME}/.horovod")


def jobs_at(host, *options, **how):
    return json.loads(host.run("horovodrun", "--status", "--json", *options, **how).stdout)["jobs"]


def entries(host):
    return list(host.path(REGISTRY).glob("*.hvd-job"))


@contextlib.contextmanager
def listed_job(host, *options):
    """A job that has an agent on h3, and has written its entry."""
    before = len(entries(host))
    with host.started("horovodrun", "-np", 1, "-H", "h3", *options, *IDLE) as launcher:
        launcher.stdout.readline()
        wait_until(lambda: len(entries(host)) > before, "the job's entry")
        yield launcher


def test_slurm_jobs_are_found_picked_and_watched_from_the_login_node(hosts):
    login, node, _ = hosts
    node.write("train.py", source(TRAIN))

    def submit(nodes, command):
        options = "--parsable", f"--nodes={nodes}", "--output=%j.log"
        return node.check("sbatch", *options, f"--wrap=horovodrun {command}").strip()

    wide = submit(2, "-np 2 --stall-check-warning-time-seconds 3 python train.py")
    small = submit(1, "-np 1 sleep 300")
    try:
        wait_until(lambda: {job["id"] for job in jobs_at(login)} == {wide, small}, "both jobs")
        log = node.path(f"{wide}.log")
        wait_until(lambda: "rank 1 on h3 is a straggler" in log.read_text(), "the warning")

        (job,) = jobs_at(login, "--job", wide, "--stacks")
        assert (job["host"], [rank["host"] for rank in job["ranks"]]) == ("h2", ["h2", "h3"])
        shares = [rank["time_shares"] for rank in job["ranks"]]
        assert [max(each, key=each.get) for each in shares] == ["waiting", "computing"]
        assert 0 < job["steps_per_second"] < 5.5
        assert all("train.py" in rank["stacks"] for rank in job["ranks"])

        with login.started("horovodrun", "--status", "--watch", "--job", wide) as watch:
            heads = (line for line in watch.stdout if line.startswith(b"Job "))
            first, second = next(heads), next(heads)
        assert first.startswith(f"Job {wide} on h2, running for ".encode())
        assert first != second
        assert log.read_text().count("straggler") == 1
    finally:
        node.check("scancel", wide, small)
    wait_until(lambda: not entries(login), "the entries to go")
    assert "you have no job" in login.run("horovodrun", "--status").stderr


def test_time_on_a_slow_link_counts_as_transfer(hosts):
    login, node, _ = hosts
    limit_rate(node, "20mbit")
    train = program("init()\nwhile True: sum_of_ranks(500_000)")

    def have_transferred():
        ranks = [rank for job in jobs_at(login) for rank in job["ranks"]]
        shares = [rank["time_shares"] for rank in ranks if rank["finished_operations"] > 1]
        return [max(each, key=each.get) for each in shares] == ["transferring"] * 2

    try:
        with node.started("horovodrun", "-np", 2, "-H", "h2,h3", *train):
            wait_until(have_transferred, "shares that are mostly transfer")
    finally:
        node.administer("tc qdisc del dev eth0 root")


def test_another_user_can_neither_see_nor_ask_nor_list_a_job(hosts):
    login, node, _ = hosts
    variables = {"HOROVOD_STATUS_DIR": f"{HOME}/{REGISTRY}"}
    with listed_job(node):
        (entry,) = entries(login)
        assert stat.S_IMODE(entry.stat().st_mode) == 0o600
        assert stat.S_IMODE(entry.parent.stat().st_mode) == 0o700
        assert jobs_at(login, other_user=True, variables=variables) == []
        assert len(jobs_at(login)) == 1

        content = entry.read_bytes()
        secret = re.search(rb"[0-9a-f]{64}$", content)[0]
        for process in (*node.processes(), *hosts[2].processes()):
            assert secret.decode() not in " ".join(process.arguments)
            with open(f"/proc/{process.pid}/environ", "rb") as environment:
                assert secret not in environment.read()

        # The other user knows all of the entry but its secret.
        login.check("mkdir", "-p", "/tmp/guess", other_user=True)
        guess = login.path("/tmp/guess") / entry.name
        for text, count in (content, 1), (content.replace(secret, b"0" * 64), 0):
            guess.write_bytes(text)
            guess.chmod(0o600)
            os.chown(guess, OTHER_UID, OTHER_UID)
            own = {"HOROVOD_STATUS_DIR": "/tmp/guess"}
            assert len(jobs_at(login, other_user=True, variables=own)) == count

        # An entry that somebody else could have written is not believed.
        entry.chmod(0o666)
        assert jobs_at(login) == []


def test_the_entry_of_a_killed_job_is_removed_once_it_is_known_to_be_dead(hosts):
    login, node, _ = hosts
    with listed_job(node) as living:
        own = entries(login)
        for asking in login, node:
            with listed_job(node) as killed:
                os.kill(node.pid_of(killed), signal.SIGKILL)
                killed.wait()
            assert len(entries(login)) == 2
            if asking is login:  # From there, a firewall that rejects looks the same.
                assert "may be killed" in login.run("horovodrun", "--status").stderr
                assert len(entries(login)) == 2
                for entry in set(entries(login)) - set(own):
                    os.utime(entry, (0, 0))
            result = asking.run("horovodrun", "--status")
            assert (result.returncode, result.stdout.count("Job "), result.stderr) == (0, 1, "")
            assert len(entries(login)) == 1
        assert living.poll() is None


def test_a_firewall_is_named_and_a_port_range_passes_it(hosts):
    login, node, _ = hosts
    node.administer("""nft 'add table inet wall
        add chain inet wall input { type filter hook input priority 0; }
        add rule inet wall input ip saddr 10.77.0.1 tcp dport != 20000-20015 drop'""")
    try:
        with listed_job(node, "--port-range", "20000-20015"), listed_job(node):
            result = login.run("horovodrun", "--status")
            assert len(entries(login)) == 2
    finally:
        node.administer("nft delete table inet wall")
    assert (result.returncode, result.stdout.count("Job ")) == (1, 1)
    assert re.fullmatch(r"horovodrun: cannot ask job \d+ on h2, .*--port-range.*\n", result.stderr)


@pytest.mark.parametrize("home", ["/no/such/home", "/usr", ""])
def test_a_job_without_a_writable_home_runs_and_is_found_on_its_own_host(hosts, home):
    login, node, _ = hosts
    how = {"variables": {"HOME": home}}
    with node.started("horovodrun", "-np", 1, "-H", "h3", *IDLE, **how) as launcher:
        launcher.stdout.readline()
        assert len(jobs_at(node, **how)) == 1
        result = login.run("horovodrun", "--status", **how)
        os.kill(node.pid_of(launcher), signal.SIGKILL)
        assert launcher.communicate()[1] == b""
    assert result.returncode == 1
    assert "HOROVOD_STATUS_DIR" in result.stderr


def test_a_job_on_one_machine_and_in_no_scheduler_is_listed_only_on_request(hosts):
    login, node, _ = hosts
    how = {"variables": {"HOROVOD_STATUS_DIR": f"{HOME}/.horovod/named/"}}
    with node.started("horovodrun", "-np", 1, *IDLE) as plain:
        plain.stdout.readline()
        with node.started("horovodrun", "-np", 1, *IDLE, **how):
            wait_until(lambda: len(jobs_at(login, **how)) == 1, "the job that has named a folder")
        assert entries(login) == []
