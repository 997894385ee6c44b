"""The chart's pods as Helm renders them, and the MPIJob's, on hosts that share no storage."""

import base64
import contextlib
import re
import shlex
import signal
import subprocess

import pytest
import yaml
from doc_snippets import snippets
from helm_chart import Release
from lab import CHECKOUT, Cluster
from lab.pods import Pod
from rank_report import answers, one_job, program, source

HOROVODRUN = 'horovodrun -np "$TOTAL_SLOTS" --hostfile /horovod/generated/hostfile'
MPIEXEC = (
    'mpiexec -n "$TOTAL_SLOTS" --hostfile /horovod/generated/hostfile'
    " --mca orte_keep_fqdn_hostnames t"
)
EXAMPLE = "/horovod/examples/tensorflow2/tensorflow2_mnist.py"


@pytest.fixture(scope="module")
def nodes():
    with Cluster(3, sshd=False, shared_home=False) as cluster:
        yield cluster.hosts


class Run(contextlib.ExitStack):
    """Does for a release what the controllers of Jobs and of the Service do."""

    def __init__(self, nodes, release):
        super().__init__()
        self._nodes, self._release = nodes, release

    def start_driver(self):
        spec = self._release.pod("driver")["spec"]
        return self._start(self._nodes[0], spec["hostname"], spec)

    def start_workers(self):
        spec = self._release.pod("worker")["spec"]
        return [self._start(node, name, spec) for name, node in self._workers().items()]

    def worker_names(self):
        service, pod = self._release.find("Service"), self._release.pod("worker")
        assert service["spec"]["clusterIP"] == "None"
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        domain = service["metadata"]["name"]
        assert pod["spec"]["subdomain"] == domain
        return {f"{name}.{domain}": node for name, node in self._workers().items()}

    def start(self):
        workers, driver = self.start_workers(), self.start_driver()
        driver.publish(self.worker_names())
        return driver, *workers

    def _workers(self):
        job = self._release.find("Job", "worker")
        assert job["spec"]["completionMode"] == "Indexed"
        indices = range(job["spec"]["parallelism"])
        return {f"{job['metadata']['name']}-{index}": self._nodes[index + 1] for index in indices}

    def _start(self, node, name, spec):
        return self.enter_context(Pod(node, name, spec, self._release.objects))


def running(command, workers=1, release="mnist", **values):
    values = {"driver": {"command": command}, "worker": {"number": workers}, **values}
    return Release(values, release=release)


def make_key(folder, *options):
    folder.mkdir(exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-N", "", *options, "-f", folder / "key"], check=True)
    return (folder / "key").read_bytes(), (folder / "key.pub").read_bytes()


def encoded(content):
    return base64.encodebytes(content).decode()


@pytest.mark.parametrize("launcher", ["horovodrun", "mpiexec"])
def test_both_driver_commands_train_and_the_worker_then_ends(nodes, launcher):
    values = {
        "horovodrun": "worker: {number: 1}",
        "mpiexec": snippets("guides/kubernetes.md", "yaml")[1],
    }
    release = Release(values[launcher])
    assert release.file("command").startswith(launcher)
    with Run(nodes, release) as run:
        driver, worker = run.start()
        assert driver.status() == 0, driver.log()
        assert float(re.search(r"held-out images: ([\d.]+)%", driver.log())[1]) > 90
        assert worker.status() == 0, worker.log()
        assert worker.log().count("Accepted publickey") == 2  # The lease, and the launcher.


@pytest.mark.parametrize("launcher", [HOROVODRUN, MPIEXEC], ids=["horovodrun", "mpiexec"])
def test_ranks_fill_every_pod_and_get_its_variables_and_directory(nodes, launcher):
    text = 'it\'s "$HOME" $(TOTAL_SLOTS) $$ {{ .Values }}\nno: `id` \\'
    body = "init(); answer([os.environ['TEXT'], os.getcwd()])"
    name = "longest-9-name-".ljust(40, "x")
    command = f"{launcher} python -c {shlex.quote(source(body))}"
    with Run(nodes, running(command, 2, name, slots=2, env={"TEXT": text})) as run:
        driver, *_ = run.start()
        assert driver.status() == 0, driver.log()
        hosts = [f"{name}-1-{pod}" for pod in ("driver", "worker-0", "worker-1") for _ in range(2)]
        assert answers(driver.log()) == one_job(*hosts, note=[text, "/home/horovod"])


def test_the_driver_waits_for_a_late_worker_and_then_needs_no_name_server(nodes):
    command = f"""
        echo begun
        while getent hosts mnist-1-worker-0.mnist-1 >/dev/null; do sleep 0.05; done
        {HOROVODRUN} hostname
        exit 7
    """
    with Run(nodes, running(command)) as run:
        driver = run.start_driver()
        driver.await_log("waiting for 1 worker")
        driver.publish(run.worker_names())
        assert "begun" not in driver.log()
        (worker,) = run.start_workers()
        driver.await_log("begun")
        driver.publish({})
        assert (driver.status(), worker.status()) == (7, 0)
        assert "[1]<stdout>:mnist-1-worker-0" in driver.log()


def test_pods_that_do_not_meet_give_up_and_say_why(nodes):
    with Run(nodes, running("echo begun", startTimeoutSeconds=1)) as run:
        (worker,), driver = run.start_workers(), run.start_driver()
        assert (driver.status(), worker.status()) == (1, 1)
        assert re.search("worker-0.mnist-1 did not answer in 1 s.*Could not resolve", driver.log())
        assert "begun" not in driver.log()
        assert "no driver came in 1 s" in worker.log()


@pytest.mark.parametrize("terminated", [(0,), (1,), (0, 1)], ids=["driver", "worker", "both"])
def test_a_terminated_pod_gives_every_rank_one_signal_and_time_to_save(nodes, terminated):
    rank = """
        import signal
        signals = []
        signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
        print("training")
        while not signals: time.sleep(0.01)
        time.sleep(0.5)
        print("saved after", len(signals))
    """
    command = f"cd /tmp && {HOROVODRUN} {shlex.join(program(rank))}; echo went on"
    with Run(nodes, running(command)) as run:
        driver, worker = pods = run.start()
        driver.await_log("training", 2)
        for index in terminated:
            pods[index].signal(signal.SIGTERM)
        assert (driver.status(), worker.status()) == (143, 0)
        assert driver.log().count("saved after 1") == 2, driver.log()
        assert "went on" not in driver.log()


def test_the_workers_end_when_the_driver_is_killed(nodes):
    with Run(nodes, running("echo begun; sleep inf")) as run:
        driver, worker = run.start()
        driver.await_log("begun")
        driver.signal(signal.SIGKILL)
        assert worker.status() == 0


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_a_given_key_pair_is_used_even_as_windows_saved_it(nodes, tmp_path, kind):
    private, public = make_key(tmp_path, "-t", kind, "-b", "2048")
    keys = {
        "privateKey": encoded(private.strip().replace(b"\n", b"\r\n")),
        "publicKey": encoded(public),
        "port": 2022,
    }
    with Run(nodes, running(f"{HOROVODRUN} cat /run/horovod/key.pub", ssh=keys)) as run:
        driver, _ = run.start()
        assert driver.status() == 0, driver.log()
        assert driver.log().count(public.split()[1].decode()) == 2


def test_a_pod_names_a_key_or_a_user_that_cannot_work(nodes, tmp_path):
    locked, other = make_key(tmp_path / "locked", "-t", "ed25519", "-a", "1", "-N", "passphrase")
    private, _ = make_key(tmp_path, "-t", "ed25519")
    for values, complaint in [
        ({"ssh": {"privateKey": encoded(locked)}}, "or has a passphrase"),
        ({"ssh": {"privateKey": encoded(private), "publicKey": encoded(other)}}, "does not belong"),
        ({"podSecurityContext": {"runAsUser": 1234}}, "an account for user 1234"),
    ]:
        with Run(nodes, running("true", workers=0, **values)) as run:
            driver = run.start_driver()
            assert driver.status() == 1
            assert complaint in driver.log()


def test_the_mpijob_forms_a_job_of_its_workers(nodes, tmp_path):
    job = yaml.safe_load((CHECKOUT / "deploy/mpijob.yaml").read_text())["spec"]
    roles = job["mpiReplicaSpecs"]
    workers = [f"mnist-worker-{index}" for index in range(roles["Worker"]["replicas"])]
    names = {f"{name}.mnist.default.svc": node for name, node in zip(workers, nodes[1:])}
    # What the operator adds, and a quicker program in the place of the example.
    private, public = make_key(tmp_path, "-t", "ecdsa", "-b", "521", "-m", "PEM")
    hostfile = "".join(f"{name} slots={job['slotsPerWorker']}\n" for name in names)
    folders = {
        job["sshAuthMountPath"]: {
            "id_rsa": private.decode(),
            "id_rsa.pub": public.decode(),
            "authorized_keys": public.decode(),
        },
        "/etc/mpi": {"hostfile": hostfile},
        EXAMPLE.rpartition("/")[0]: {EXAMPLE.rpartition("/")[2]: source()},
    }
    objects = []
    launcher, worker = (roles[role]["template"]["spec"] for role in ("Launcher", "Worker"))
    for number, (folder, files) in enumerate(folders.items()):
        name = f"added-{number}"
        objects.append({"kind": "ConfigMap", "metadata": {"name": name}, "data": files})
        for spec in (launcher, worker):
            spec.setdefault("volumes", []).append({"name": name, "configMap": {"name": name}})
            mounts = spec["containers"][0].setdefault("volumeMounts", [])
            mounts.append({"name": name, "mountPath": folder})

    with contextlib.ExitStack() as pods:
        for name, node in zip(workers, nodes[1:]):
            node.administer("mkdir -p /etc/mpi")
            pods.enter_context(Pod(node, name, worker, objects)).await_log("Server listening")
        nodes[0].administer("mkdir -p /etc/mpi")
        pod = pods.enter_context(Pod(nodes[0], "mnist-launcher", launcher, objects))
        pod.publish(names)
        assert pod.status() == 0, pod.log()
        assert answers(pod.log()) == one_job(*workers)
