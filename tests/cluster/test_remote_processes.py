"""Output, exit codes, signals and clean-up are the same by every way of starting an agent."""

import contextlib
import os
import re
import signal
import time
from typing import NamedTuple

import pytest
from exec_service import PBS_TMRSH, exec_service
from lab import HOME, Cluster
from lab.host import HANG_GUARD, wait_until
from lab.slurm import start_slurm
from lab.ssh import remove_ssh_program
from launcher_harness import hear, process_field, python, shell
from rank_report import answers, one_job, program

STUBBORN_FAMILY = shell("""
    [ $HOROVOD_RANK = 0 ] || trap '' INT TERM
    sleep 300 &
    setsid sh -c 'sleep 300 &'
    echo $HOROVOD_SECRET $HOROVOD_GLOO_RENDEZVOUS_PORT
    exec sleep 300
""")

# Says each signal that comes, and after one that ends the job, takes its time to save.
SAVER = python("""
    heard = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
    signal.pthread_sigmask(signal.SIG_BLOCK, heard)
    say("ready")
    while "USR" in (name := signal.sigwait(heard).name):
        say(name)
    say(name)
    time.sleep(float(sys.argv[1]))
    say("saved", *signal.sigpending())
""")


class Way(NamedTuple):
    hosts: list
    options: list
    variables: dict

    def command(self, *words):
        return ["horovodrun", "-np", 4, "-H", "h1:2,h2:2", *self.options, *words]

    def run(self, *words, variables=(), **how):
        both = {**self.variables, **dict(variables)}
        return self.hosts[0].run(*self.command(*words), variables=both, **how)

    def started(self, *words, variables=()):
        both = {**self.variables, **dict(variables)}
        return self.hosts[0].started("setsid", *self.command(*words), variables=both)

    def processes(self):
        return [process for host in self.hosts for process in host.processes()]


def allocate(host):
    """Returns what salloc would give its shell."""
    granted = host.run("salloc", "--no-shell", "--nodes=2", "--ntasks-per-node=2").stderr
    return {
        "SLURM_JOB_ID": re.search(r"Granted job allocation (\d+)", granted)[1],
        "SLURM_JOB_NODELIST": "h[1-2]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_TASKS_PER_NODE": "2(x2)",
    }


@pytest.fixture(scope="module", params=["libssh2", "ssh", "srun", "pbs_tmrsh"])
def way(request):
    name, options, variables = request.param, [], {}
    with Cluster(2, sshd="ssh" in name) as cluster:
        h1 = cluster.hosts[0]
        if name == "libssh2":
            remove_ssh_program(h1)
        elif name == "srun":
            start_slurm(cluster.hosts)
            variables = allocate(h1)
        elif name == "pbs_tmrsh":
            options = ["--rsh", PBS_TMRSH]
        with exec_service(cluster.hosts):
            yield Way(cluster.hosts, options, variables)


@pytest.fixture
def by_ssh():
    with Cluster(2) as cluster:
        yield Way(cluster.hosts, [], {})


def everybody(text):
    return [(rank, text) for rank in range(4)]


def test_the_ranks_form_one_job(way):
    result = way.run(*program())
    assert answers(result.stdout) == one_job("h1", "h1", "h2", "h2"), result.stderr
    assert (result.returncode, result.stderr) == (0, "")
    assert not list(way.hosts[0].path(HOME).glob(".horovod-call-*"))


def test_much_input_and_output_cross_unchanged(way):
    lines = [f"{number} \t\x01\x04\x7f\u00e9~." for number in range(150_000)]
    command = ["horovodrun", "-np", 1, "-H", "h2", *way.options, "cat"]
    result = way.hosts[0].run(*command, stdin="\n".join(lines) + "\n", variables=way.variables)
    assert result.stdout.split("\n")[:-1] == [f"[0]<stdout>:{line}" for line in lines]


@pytest.mark.parametrize(
    ("ending", "status", "words"),
    [
        ("exit 7", 7, "exited with status 7"),
        ("kill -9 $$", 137, "was killed by signal 9 (SIGKILL)"),
    ],
)
def test_a_failed_rank_ends_every_host_and_is_named(way, ending, status, words):
    result = way.run(*shell(f"[ $HOROVOD_RANK = 2 ] || exec sleep 300; echo oops >&2; {ending}"))
    assert result.returncode == status
    assert result.stderr.splitlines()[0] == "[2]<stderr>:oops"
    assert result.stderr.splitlines()[-1] == f"horovodrun: rank 2 on h2 {words}"
    wait_until(lambda: not way.processes(), "clean hosts")


def test_ctrl_c_and_user_signals_reach_each_rank_once_and_leave_time_to_save(way):
    with way.started("--grace-period", 60, *SAVER, 0.3) as launcher:
        hear(launcher, 4)
        for number in signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT:
            os.killpg(way.hosts[0].pid_of(launcher), number)
            if number != signal.SIGINT:
                assert hear(launcher, 4) == everybody(number.name)
        assert hear(launcher, 8) == sorted(everybody("SIGINT") + everybody("saved"))
        assert launcher.wait(HANG_GUARD) == 1


def test_arguments_give_nothing_away_and_a_killed_launcher_leaves_nothing(way):
    private = {"TOKEN": "inherited-value"}
    with way.started("--grace-period", 600, *STUBBORN_FAMILY, variables=private) as launcher:
        secret, _ = hear(launcher, 4)[-1][1].split()
        processes = way.processes()
        assert sum(process.name == "hvd-agent" for process in processes) == 2
        for process in processes:
            assert not re.search(f"{secret}|inherited-value", " ".join(process.arguments))
        os.kill(way.hosts[0].pid_of(launcher), signal.SIGKILL)
        promised = time.monotonic() + 5
        while way.processes() and time.monotonic() < promised:
            time.sleep(0.02)
        assert way.processes() == []


def test_a_killed_remote_agent_is_named_and_its_host_is_cleaned(way):
    with way.started(*shell("sleep 300 & echo ready; wait")) as launcher:
        hear(launcher, 4)
        [agent] = [it for it in way.hosts[1].processes() if it.name == "hvd-agent"]
        os.kill(agent.pid, signal.SIGKILL)
        errors = launcher.communicate(timeout=HANG_GUARD)[1].decode()
    assert launcher.returncode == 1
    assert re.search("the agent on h2 failed: .*signal 9", errors.splitlines()[-1])
    wait_until(lambda: not way.processes(), "clean hosts")


def test_ctrl_c_kills_what_ignores_it_and_frees_the_port(by_ssh):
    with by_ssh.started("--grace-period", 1, *STUBBORN_FAMILY) as launcher:
        _, port = hear(launcher, 4)[0][1].split()
        os.killpg(by_ssh.hosts[0].pid_of(launcher), signal.SIGINT)
        assert launcher.wait(HANG_GUARD) == 1
    assert {process.name for process in by_ssh.processes()} <= {"sshd", "sshd-session"}
    assert f":{port} " not in by_ssh.hosts[0].check("ss", "--listening", "--tcp", "--numeric")


def test_ctrl_z_suspends_the_ranks_of_other_hosts_too(by_ssh):
    def states():
        ranks = [it for it in by_ssh.processes() if it.name == "sleep"]
        return [process_field(rank.pid, "State") for rank in ranks]

    as_a_job = ["bash", "-c", 'set -m; "$@" & exec tail -f /dev/null', "bash"]
    h1 = by_ssh.hosts[0]
    with h1.started("setsid", *as_a_job, *by_ssh.command("sleep", 300)):
        wait_until(lambda: states() == ["S"] * 4, "the ranks")
        [launcher] = [it.pid for it in h1.processes() if it.name == "horovodrun"]
        os.kill(launcher, signal.SIGTSTP)
        wait_until(lambda: process_field(launcher, "State") == "T", "the launcher to stop")
        wait_until(lambda: states() == ["T"] * 4, "the ranks to stop")
        os.kill(launcher, signal.SIGCONT)
        wait_until(lambda: states() == ["S"] * 4, "the ranks to go on")


def test_the_grace_period_can_be_longer_than_the_default(by_ssh):
    with by_ssh.started("--grace-period", 60, *SAVER, 5.5) as launcher:
        hear(launcher, 4)
        os.kill(by_ssh.hosts[0].pid_of(launcher), signal.SIGTERM)
        assert hear(launcher, 8) == sorted(everybody("SIGTERM") + everybody("saved"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_a_launcher_that_is_still_logging_in_can_be_ended(by_ssh, number):
    by_ssh.hosts[0].write(".ssh/config", "ProxyCommand sh -c 'cat >/dev/null'")
    with by_ssh.started("--start-timeout", 600, *shell("echo ready; exec sleep 300")) as launcher:
        hear(launcher, 2)
        wait_until(lambda: any(it.name == "cat" for it in by_ssh.processes()), "the proxy")
        os.kill(by_ssh.hosts[0].pid_of(launcher), number)
        errors = launcher.communicate(timeout=HANG_GUARD)[1]
    if number == signal.SIGINT:
        assert errors == b"horovodrun: ended the job on signal 2 (SIGINT)\n"
    wait_until(lambda: not by_ssh.processes(), "clean hosts")


def test_a_remote_rank_gets_our_variables_on_top_of_its_own_but_not_our_gpus(by_ssh):
    by_ssh.hosts[1].write(".bashrc", "export SHARED=theirs ONLY_THERE=theirs")
    ours = {"SHARED": "ours", "CUDA_VISIBLE_DEVICES": "3", "BASH_FUNC_f%%": "() { :; }"}
    names = [*ours, "ONLY_THERE", "HOROVOD_GLOO_IFACE", "NCCL_SOCKET_IFNAME"]
    show = python("say(*(os.environ.get(name, '-') for name in sys.argv[1:]))")
    output = by_ssh.run(*show, *names, variables=ours).stdout
    assert "[0]<stdout>:ours 3 () { :; } - - -\n" in output
    assert "[3]<stdout>:ours - () { :; } theirs - -\n" in output
    output = by_ssh.run("CUDA_VISIBLE_DEVICES=1", "printenv", "CUDA_VISIBLE_DEVICES").stdout
    assert "[3]<stdout>:1\n" in output


def test_a_command_that_one_host_lacks_names_that_host(by_ssh):
    by_ssh.hosts[0].write("/tmp/train", "#!/bin/sh\nexec sleep 300\n", 0o755)
    result = by_ssh.run("/tmp/train")
    assert result.returncode == 127
    assert re.search("on h2 did not start.*'/tmp/train'", result.stderr.splitlines()[-1])


def test_a_remote_shell_that_fails_is_explained(two_hosts):
    for rsh, words in [
        ("no-such-shell", "no-such-shell: not found.*--rsh"),
        ("echo pod is gone >&2; false", "status 1, and said: .pod is gone.*runs a command on h2"),
    ]:
        result = two_hosts[0].run("horovodrun", "-np", 1, "-H", "h2", "--rsh", rsh, "true")
        assert result.returncode == 1
        assert re.search(f"cannot start ranks on h2: .*{words}", result.stderr)


@contextlib.contextmanager
def batch_job(host, options, *command):
    """Yields the job's id, and a function that returns its output so far."""
    host.write("job.sh", '#!/bin/sh\nexec horovodrun -np 2 -H h1,h2 "$@"\n')
    job = host.check("sbatch", "--parsable", "-N2", *options, "job.sh", *command).strip()
    log = host.path(f"slurm-{job}.out")
    try:
        yield job, lambda: log.read_text() if log.exists() else ""
    finally:
        host.run("scancel", job)


@pytest.mark.parametrize(
    ("options", "share"),
    [
        (["--ntasks-per-node=2", "--cpus-per-task=4", "--gres=gpu:2"], "8 0,1"),
        (["--ntasks-per-node=3", "--gpus-per-task=1"], "3 0,1,2"),
        (["--ntasks=2", "--gpus=6"], "1 0,1"),
    ],
)
def test_srun_gives_the_agent_the_whole_share_of_its_node(slurm_nodes, options, share):
    show = shell("echo $SLURMD_NODENAME $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES")
    with batch_job(slurm_nodes[0], options, *show) as (_, output):
        wait_until(lambda: re.search(r"\[1]|horovodrun:", output()), "the rank on h2")
        assert f"[1]<stdout>:h2 {share}\n" in output()


def test_scancel_reaches_each_rank_once_whichever_steps_it_signals(slurm_nodes):
    h1 = slurm_nodes[0]
    with batch_job(h1, [], *SAVER, 1.5) as (job, output):
        for text, options in [
            ("ready", ["--signal=USR1"]),  # The remote step alone.
            ("SIGUSR1", ["--signal=USR2", "--batch"]),  # The launcher alone.
            ("SIGUSR2", []),  # Every process.
        ]:
            wait_until(lambda text=text: output().count(f":{text}\n") >= 2, text)
            h1.check("scancel", *options, job)
        wait_until(lambda: "horovodrun:" in output(), "the end of the job")
    for rank in 0, 1:
        said = re.findall(rf"\[{rank}]<stdout>:(.*)", output())
        assert said == ["ready", "SIGUSR1", "SIGUSR2", "SIGTERM", "saved"]
    assert output().endswith("horovodrun: ended the job on signal 15 (SIGTERM)\n")
