"""Ranks get all the time to save that a scheduler or Kubernetes gives, and no more without one."""

import contextlib
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml
from exec_service import PBS_TMRSH, exec_service
from lab import CHECKOUT, HOME, Cluster
from lab.host import HANG_GUARD, wait_until
from lab.slurm import start_slurm
from launcher_harness import hear, read_until
from rank_report import source

# Rank 1 dies of the signal, and rank 3 fails because of that. Ranks 0 and 2 save for as long as
# the test likes, and print more than the launcher's credit allows for.
SAVER = source("""
    import pathlib, signal
    folder, me = pathlib.Path(sys.argv[1]), int(os.environ["HOROVOD_RANK"])
    if me != 1:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGUSR2])
    init()
    (folder / f"ready-{me}").touch()
    print("ready")
    if me == 1:
        time.sleep(300)
    if me == 3:
        sum_of_ranks()
    number = signal.sigwait([signal.SIGINT, signal.SIGTERM, signal.SIGUSR2])
    (folder / f"saving-{me}").touch()
    while not (folder / "disk-is-done").exists():
        time.sleep(0.05)
    if (folder / "be-loud").exists():
        print("x" * 2_000_000)
    (folder / f"saved-{me}").write_text(" ".join(it.name for it in [number, *signal.sigpending()]))
""")
# The launcher prints this at the moment at which it would otherwise kill.
WAITING = "waiting for ranks 0, 2 to exit, until the scheduler ends the job"
IN_A_POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}


class Savers:
    """The four ranks of one job, seen through their folder."""

    def __init__(self, host, name):
        host.check("mkdir", name)
        host.write(f"{name}/saver.py", SAVER)
        self.host, self.name, self.folder = host, name, host.path(name)
        self.command = f"python {name}/saver.py {name}"

    def await_files(self, stage, count):
        wait_until(lambda: len(list(self.folder.glob(f"{stage}-*"))) == count, f"{stage} ranks")

    def submit(self, line):
        self.host.write(f"{self.name}/job.sh", f"#!/bin/bash\n{line.format(self.command)}\n")
        options = "--parsable", "-N2", "--ntasks-per-node=2", f"--output={self.name}/log"
        job = self.host.check("sbatch", *options, "--time=9", f"{self.name}/job.sh").strip()
        self.await_files("ready", 4)
        return job

    def log(self):
        return (self.folder / "log").read_text()

    def finish(self, ranks=(0, 2)):
        """Returns the signals that each of the ranks has got."""
        (self.folder / "disk-is-done").touch()
        files = [self.folder / f"saved-{rank}" for rank in ranks]
        wait_until(lambda: all(it.exists() and it.read_text() for it in files), "the checkpoints")
        return [file.read_text() for file in files]


def side_by_side(check, cases):
    """Most of each case's time is spent waiting."""
    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(check, cases, cases.values()))


@pytest.fixture(scope="module")
def nodes():
    with Cluster(2, sshd=False) as cluster:
        start_slurm(cluster.hosts)
        yield cluster.hosts


@pytest.fixture(scope="module", autouse=True)
def out_of_time(nodes):
    """Slurm checks time limits every 30 seconds, so this job runs beside the other tests."""
    savers = Savers(nodes[0], "time-limit")
    job = savers.submit("exec horovodrun {}")
    nodes[0].administer(f"scontrol update JobId={job} EndTime=now+1")

    def save():
        wait_until(lambda: WAITING in savers.log(), "the reminder")
        return savers.finish(), savers.log()

    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(save)


def test_ranks_save_however_slurm_ends_the_job(nodes):
    elastic = "exec horovodrun --min-np 1 bash -c '{}; true'"
    cases = {
        "scancel": ("exec horovodrun {}", "scancel {}"),
        "requeue": ("exec horovodrun {}", "scontrol requeuehold {}"),
        "no-exec": ("horovodrun {} 2>&1; true", "scancel {}"),
        "only-the-steps": ("exec horovodrun {}", "scancel --signal=TERM {}"),
        "elastic-in-a-wrapper": (elastic, "scancel {}"),
    }

    def check(name, case):
        script, ending = case
        savers = Savers(nodes[0], name)
        nodes[0].check(*ending.format(savers.submit(script)).split())
        wait_until(lambda: "until the scheduler ends the job" in savers.log(), "the reminder")
        assert savers.finish() == ["SIGTERM"] * 2, name
        wait_until(lambda: re.search("horovodrun: .*signal 15", savers.log()), "the end")
        assert "killed rank" not in savers.log()

    side_by_side(check, cases)


def test_a_remote_rank_saves_even_if_slurm_kills_the_launcher_with_its_batch_shell():
    # Like cgroups, this way of tracking finds the launcher after its parent has died.
    with Cluster(2, sshd=False) as cluster:
        start_slurm(cluster.hosts, tracking="pgid")
        h1, h2 = cluster.hosts
        savers = Savers(h1, "orphans")
        h1.write(
            "orphans/saver.py", "import signal; signal.signal(signal.SIGTERM, print)\n" + SAVER
        )
        job = savers.submit("horovodrun {}; true")
        wait_until(lambda: "Write 'exec horovodrun'" in savers.log(), "the warning")
        h1.check("scancel", job)
        wait_until(lambda: "horovodrun" not in [it.name for it in h1.processes()], "Slurm's kill")
        (savers.folder / "be-loud").touch()
        assert savers.finish(ranks=[2]) == ["SIGTERM"]
        wait_until(lambda: not h2.processes(), "a clean host")


def test_ranks_save_under_the_other_schedulers_and_in_pods():
    """Only the variables and the signals stand for those systems."""
    pbs = {"PBS_JOBID": "41.server", "PBS_NODEFILE": f"{HOME}/nodes"}
    lsf = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "h1 2 h2 2"}
    grid_engine = {"JOB_ID": "7", "SGE_ROOT": "/", "PE_HOSTFILE": f"{HOME}/pe-hosts"}
    cases = {
        "qdel": (pbs, ["--rsh", PBS_TMRSH], signal.SIGTERM),
        "bkill": (lsf, [], signal.SIGINT),
        "qsub-notify": (grid_engine, [], signal.SIGUSR2),
        "pod": (IN_A_POD, ["-np", 4, "-H", "h1:2,h2:2"], signal.SIGTERM),
    }

    def check(name, case):
        variables, options, number = case
        savers = Savers(h1, name)
        with h1.started(
            "horovodrun", *options, *savers.command.split(), variables=variables
        ) as job:
            hear(job, 4)
            os.kill(h1.pid_of(job), number)
            read_until(job.stderr.fileno(), WAITING.encode())
            assert savers.finish() == [number.name] * 2
            assert b"killed rank" not in job.communicate(timeout=HANG_GUARD)[1]

    with Cluster(2) as cluster, exec_service(cluster.hosts):
        h1 = cluster.hosts[0]
        h1.write("nodes", "h1\nh1\nh2\nh2\n")
        h1.write("pe-hosts", "h1 2 all.q@h1 UNDEFINED\nh2 2 all.q@h2 UNDEFINED\n")
        side_by_side(check, cases)


def test_an_mpijobs_worker_pod_stays_until_its_ranks_have_saved():
    roles = yaml.safe_load((CHECKOUT / "deploy/mpijob.yaml").read_text())["spec"]["mpiReplicaSpecs"]
    [worker] = roles["Worker"]["template"]["spec"]["containers"]
    with Cluster(2) as cluster, contextlib.ExitStack() as stack:
        h1, h2 = cluster.hosts
        savers = Savers(h1, "evicted")
        launch = "horovodrun", "-np", 4, "-H", "h1:2,h2:2", *savers.command.split()
        hear(stack.enter_context(h1.started(*launch, variables=IN_A_POD)), 4)
        hook = stack.enter_context(h2.started(*worker["lifecycle"]["preStop"]["exec"]["command"]))
        savers.await_files("saving", 2)
        assert hook.poll() is None
        assert savers.finish() == ["SIGTERM"] * 2
        assert hook.wait(HANG_GUARD) == 0


def test_in_an_allocation_the_launcher_kills_where_slurm_would_not_and_says_so(nodes):
    h1 = nodes[0]
    cases = {
        "ctrl-c": ("", "scancel --batch --signal=INT {}", 5),
        "explicit": ("--grace-period 1", "scancel {}", 1),
    }

    def check(name, case):
        options, ending, seconds = case
        savers = Savers(h1, name)
        h1.check(*ending.format(savers.submit(f"exec horovodrun {options} {{}}")).split())
        wait_until(lambda: "horovodrun: ended the job" in savers.log(), "the end")
        words = rf"killed ranks 0, 2(-3)? after a grace period of {seconds} s\..*--grace-period"
        assert re.search(words, savers.log().splitlines()[-2]), savers.log()

    side_by_side(check, cases)


def test_ranks_save_at_the_time_limit(out_of_time):
    signals, log = out_of_time.result()
    assert [each.split()[0] for each in signals] == ["SIGTERM"] * 2  # Slurm sends a step two.
    assert "DUE TO TIME LIMIT" in log
