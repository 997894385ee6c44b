"""The image, the chart, the MPIJob's pods and kubectl exec, on three nodes of a real Kubernetes."""

import base64
import itertools
import json
import re
import shlex
import subprocess

import pytest
import yaml
from doc_snippets import snippets
from helm_chart import CHART, Release
from lab import CHECKOUT
from lab.images import IMAGE, container_tools
from lab.kubernetes import OTHER_SCHEDULER, SHARED, Namespace, eventually, kubernetes, programs
from lab.kubernetes_node import OTHER_RUNTIME, OTHER_RUNTIME_LOG
from mpi_operator import objects_of
from rank_report import answers, one_job, source

PAGE = "guides/kubernetes.md"
HOROVODRUN = 'horovodrun -np "$TOTAL_SLOTS" --hostfile /horovod/generated/hostfile'
MPIEXEC = (
    'mpiexec -n "$TOTAL_SLOTS" --hostfile /horovod/generated/hostfile'
    " --mca orte_keep_fqdn_hostnames t"
)
DRIVER, WORKER = "mnist-1-driver", "mnist-1-worker"
ARBITRARY_ID = 1000680000  # As OpenShift gives them out.
both_launchers = pytest.mark.parametrize(
    "launcher", [HOROVODRUN, MPIEXEC], ids=["horovodrun", "mpiexec"]
)
numbers = itertools.count()

SAVER = """
    import signal
    signals = []
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    print("training")
    while not signals: time.sleep(0.01)
    time.sleep(2)
    print("saved after", len(signals))
"""


@pytest.fixture(scope="module")
def nodes():
    with kubernetes(3) as hosts:
        yield hosts


@pytest.fixture
def space(nodes):
    """A new namespace, which admits only the pods that meet the restricted policy."""
    space = Namespace(nodes, f"test-{next(numbers)}")
    space.check("kubectl", "create", "namespace", space.name)
    enforce(space, "restricted")
    eventually(lambda: space.get("serviceaccounts"), "the default service account")
    yield space
    print(space.check("kubectl", "get", "pods,events", "--output=wide"))  # Shown on failure.
    space.check("kubectl", "delete", "namespace", space.name, "--wait=false")


def enforce(space, policy):
    labels = [f"pod-security.kubernetes.io/{mode}={policy}" for mode in ("enforce", "warn")]
    space.check("kubectl", "label", "--overwrite", "namespace", space.name, *labels)


def manifest(kind, name, api="v1", **fields):
    return {"apiVersion": api, "kind": kind, "metadata": {"name": name}, **fields}


def python(*body):
    return f"python -c {shlex.quote(source(*body))}"


def running(command, workers=1, **values):
    return {"driver": {"command": command}, "worker": {"number": workers}, **values}


def install(space, values, release="mnist", verb="install"):
    """Returns what Helm prints. It must pass on no warning of the API server."""
    text = values if isinstance(values, str) else json.dumps(values)
    result = space.run("helm", verb, release, CHART, "--values=-", stdin=text)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def outcome(space, job=DRIVER):
    """The output of a Job's pod, which must succeed."""
    statuses, log = space.statuses(job), space.log(job)
    assert statuses == [0], log
    return log


def accuracy(log):
    return float(re.search(r"held-out images: ([\d.]+)%", log)[1])


def claim_storage(space):
    """Makes the claim `training`, and returns the folder behind it."""
    folder = f"{SHARED}/{space.name}"
    space.nodes[0].administer(f"mkdir -m 777 {folder}")
    size, modes = {"storage": "1Gi"}, {"accessModes": ["ReadWriteMany"]}
    volume = {**modes, "capacity": size, "hostPath": {"path": folder}}
    claim = {**modes, "resources": {"requests": size}, "volumeName": space.name}
    space.apply(manifest("PersistentVolume", space.name, spec=volume))
    space.apply(manifest("PersistentVolumeClaim", "training", spec=claim))
    return space.nodes[0].path(folder)


def make_key(folder, *options):
    folder.mkdir(exist_ok=True)
    subprocess.run(["ssh-keygen", "-q", "-N", "", *options, "-f", folder / "key"], check=True)
    return (folder / "key").read_text(), (folder / "key.pub").read_text()


def encoded(text):
    return base64.encodebytes(text.encode()).decode()


def container_id(pod):
    return pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")


def node_of(space, pod):
    (node,) = (node for node in space.nodes if node.name == pod["spec"]["nodeName"])
    return node


def test_the_manuals_commands_train_a_model_and_the_jobs_complete(space):
    log = space.check("bash", "-euc", snippets(PAGE, "sh")[1], REPOSITORY="roundel")
    assert accuracy(log) > 90
    assert space.statuses(DRIVER) + space.statuses(WORKER, 2) == [0, 0, 0]
    space.check("kubectl", "wait", "--for=condition=complete", "--timeout=5m", "jobs", "--all")


def test_the_manuals_mpiexec_trains_a_model(space):
    install(space, snippets(PAGE, "yaml")[1])
    assert accuracy(outcome(space)) > 90
    assert space.statuses(WORKER) == [0]
    assert space.log(WORKER).count("Accepted publickey") == 2  # The lease, and the launcher.


def test_the_commands_in_helms_notes_show_a_run_that_ends_at_once(space):
    notes = install(space, running("echo all done", workers=0)).partition("NOTES:")[2]
    commands = "\n".join(line for line in notes.splitlines() if line.startswith("  "))
    assert "all done\n" in Namespace(space.nodes, "default").check("bash", "-euc", commands)


def test_the_manuals_own_script_gets_its_volume_and_a_rank_for_each_gpu(space):
    """The nodes only claim to have GPUs."""
    gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "8"}}})
    for node in space.nodes:
        space.check("kubectl", "patch", "node", node.name, "--subresource=status", "--patch", gpus)
    (claim_storage(space) / "train.py").write_text(source())
    values = yaml.safe_load(snippets(PAGE, "yaml")[0])
    values["image"]["tag"] = IMAGE.partition(":")[2]
    install(space, values)
    pods = [DRIVER, *(f"{WORKER}-{index}" for index in range(3))]
    assert answers(outcome(space)) == one_job(*(pod for pod in pods for _ in range(4)))


@both_launchers
def test_ranks_fill_every_pod_and_get_its_variables_and_directory(space, launcher):
    text = 'it\'s "$HOME" $(TOTAL_SLOTS) $$ {{ .Values }}\nno: `id` \\'
    program = python("init(); answer([os.environ['TEXT'], os.getcwd()])")
    name = "longest-9-name-".ljust(40, "x")
    # Pods of one node share a kernel, but no /dev/shm.
    place = {"nodeSelector": {"kubernetes.io/hostname": "h2"}}
    install(space, running(f"{launcher} {program}", 2, slots=2, env={"TEXT": text}, **place), name)
    hosts = [f"{name}-1-{pod}" for pod in ("driver", "worker-0", "worker-1") for _ in range(2)]
    log = outcome(space, f"{name}-1-driver")
    assert answers(log) == one_job(*hosts, note=[text, "/home/horovod"])


def test_the_driver_waits_for_a_late_worker_and_then_needs_no_name_server(space):
    command = f"""
        echo begun
        while getent hosts {WORKER}-0.mnist-1 >/dev/null; do sleep 0.2; done
        {HOROVODRUN} hostname
        exit 7
    """
    release = Release(running(command))
    worker = release.find("Job", "worker")
    space.apply(*(each for each in release.objects if each is not worker))
    space.await_log(DRIVER, "waiting for 1 worker")
    assert "begun" not in space.log(DRIVER)
    space.apply(worker)
    space.await_log(DRIVER, "begun")
    space.check("kubectl", "delete", "service", "mnist-1")
    assert space.statuses(DRIVER) + space.statuses(WORKER) == [7, 0]
    assert f"[1]<stdout>:{WORKER}-0" in space.log(DRIVER)


def test_pods_that_do_not_meet_give_up_and_say_why(space):
    release = Release(running("echo begun", startTimeoutSeconds=9))
    space.apply(*(each for each in release.objects if each["kind"] != "Service"))
    assert space.statuses(DRIVER) + space.statuses(WORKER) == [1, 1]
    assert re.search("worker-0.mnist-1 did not answer in 9 s.*Could not resolve", space.log(DRIVER))
    assert "begun" not in space.log(DRIVER)
    assert "no driver came in 9 s" in space.log(WORKER)


def start_savers(space):
    """Starts three ranks that save on SIGTERM, and returns a check that they have done so."""
    log = claim_storage(space) / "log"
    launch = f"{HOROVODRUN} --grace-period 60 {python(SAVER)}"
    values = running(f"exec &>/data/log; {launch}; echo went on", 2)
    storage = yaml.safe_load(snippets(PAGE, "yaml")[0])
    values.update({name: storage[name] for name in ("volumes", "volumeMounts")})
    install(space, {**values, "terminationGracePeriodSeconds": 90})
    eventually(lambda: log.exists() and log.read_text().count("training") == 3, "the ranks")
    (driver,) = space.pods(DRIVER)

    def patch_driver(metadata):
        patch = json.dumps({"metadata": metadata})
        space.check("kubectl", "patch", "pod", driver["metadata"]["name"], "--patch", patch)

    # A finalizer keeps the driver's status after its pod has been deleted. The Job's own finalizer
    # must stay, because a Job that has not counted its failed pod starts another.
    ours = ["roundel.test/keep"]
    patch_driver({"finalizers": ours})

    def check():
        assert space.statuses(DRIVER) == [143]
        assert log.read_text().count("saved after 1") == 3, log.read_text()
        assert "went on" not in log.read_text()
        patch_driver({"$deleteFromPrimitiveList/finalizers": ours})

    return check


def names_of_objects(space):
    found = space.get("pods,jobs,services,configmaps,secrets", "--selector=roundel/run")
    return [each["metadata"]["name"] for each in found]


@pytest.mark.parametrize("job", [DRIVER, WORKER])
def test_an_eviction_gives_every_rank_one_signal_and_time_to_save_and_fails_the_run(space, job):
    check_that_all_saved = start_savers(space)
    pods = {pod["metadata"]["name"] for pod in space.get("pods")}
    name = space.pods(job)[0]["metadata"]["name"]
    path = f"/api/v1/namespaces/{space.name}/pods/{name}/eviction"
    eviction = json.dumps(manifest("Eviction", name, "policy/v1"))
    space.check("kubectl", "create", "--raw", path, "--filename=-", stdin=eviction)
    check_that_all_saved()
    space.check("kubectl", "wait", "--for=condition=failed", "--timeout=5m", f"job/{DRIVER}")
    eventually(lambda: not space.get("pods", "--field-selector=status.phase=Running"), "the end")
    scheduled = space.get("events", "--field-selector=reason=Scheduled")
    assert {event["involvedObject"]["name"] for event in scheduled} == pods  # None was replaced.


def test_an_upgrade_lets_the_ranks_save_and_starts_a_new_run(space):
    check_that_all_saved = start_savers(space)
    install(space, running(f"{HOROVODRUN} {python()}"), verb="upgrade")
    check_that_all_saved()
    log = outcome(space, "mnist-2-driver")
    assert answers(log) == one_job("mnist-2-driver", "mnist-2-worker-0")
    eventually(lambda: all("mnist-2" in name for name in names_of_objects(space)), "the old run")


def test_uninstalling_lets_the_ranks_save_and_leaves_nothing(space):
    check_that_all_saved = start_savers(space)
    assert len(names_of_objects(space)) == 8
    space.check("helm", "uninstall", "mnist")
    check_that_all_saved()
    eventually(lambda: not names_of_objects(space), "an empty namespace")


def kill(space, pod):
    """Ends the pod's container without warning, as a lack of memory does."""
    ctr = [container_tools() / "usr/bin/ctr", "--namespace=k8s.io", "tasks", "kill", "--signal=9"]
    node_of(space, pod).check(*ctr, container_id(pod), root=True)


@pytest.mark.parametrize(("job", "statuses"), [(DRIVER, [137, 0]), (WORKER, [1, 137])])
def test_a_killed_pod_ends_the_other(space, job, statuses):
    install(space, running(f"{HOROVODRUN} sh -c 'echo begun; exec sleep inf'"))
    space.await_log(DRIVER, "begun", 2)
    space.check("kubectl", "wait", "--for=condition=ready", "--timeout=5m", "pods", "--all")
    kill(space, *space.pods(job))
    assert space.statuses(DRIVER) + space.statuses(WORKER) == statuses


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_a_given_key_pair_is_used_even_as_windows_saved_it(space, tmp_path, kind):
    private, public = make_key(tmp_path, "-t", kind, "-b", "2048")
    keys = {
        "privateKey": encoded(private.strip().replace("\n", "\r\n")),
        "publicKey": encoded(public),
        "port": 2022,
    }
    install(space, running(f"{HOROVODRUN} cat /run/horovod/key.pub", ssh=keys))
    assert outcome(space).count(public.split()[1]) == 2


def test_a_pod_names_a_key_or_a_user_that_cannot_work(space, tmp_path):
    locked, other = make_key(tmp_path / "locked", "-t", "ed25519", "-a", "1", "-N", "passphrase")
    private, _ = make_key(tmp_path, "-t", "ed25519")
    space.apply(manifest("ConfigMap", "own", data={"passwd": "root:x:0:0::/root:/bin/sh\n"}))
    own_accounts = {
        "volumes": [{"name": "own", "configMap": {"name": "own"}}],
        "volumeMounts": [{"name": "own", "mountPath": "/etc/passwd", "subPath": "passwd"}],
    }
    cases = {
        "or has a passphrase": {"ssh": {"privateKey": encoded(locked)}},
        "does not belong": {"ssh": {"privateKey": encoded(private), "publicKey": encoded(other)}},
        "an account for user 1000": own_accounts,
    }
    for number, values in enumerate(cases.values()):
        install(space, running("true", workers=0, **values), f"case{number}")
    for number, complaint in enumerate(cases):
        assert space.statuses(f"case{number}-1-driver") == [1]
        assert complaint in space.log(f"case{number}-1-driver")


@pytest.mark.parametrize(
    ("user", "group", "expected"),
    [
        (ARBITRARY_ID, 0, [ARBITRARY_ID, f"user{ARBITRARY_ID}"]),
        (65534, 65534, [65534, "user65534"]),  # Its account in the image cannot log in.
        (None, None, [1000, "horovod"]),
    ],
    ids=["unknown", "nologin", "unset"],
)
def test_any_user_id_can_log_in_and_start_ranks(space, user, group, expected):
    program = python("""
        import getpass, tempfile
        for folder in ".", os.environ["HOME"]: tempfile.TemporaryFile(dir=folder)
        init(); answer([os.getuid(), getpass.getuser()])
    """)
    context = {"runAsUser": user, "runAsGroup": group, "fsGroup": user}
    command = f"set -e; {HOROVODRUN} {program}; {MPIEXEC} {program}"
    install(space, running(command, podSecurityContext=context))
    job = one_job(DRIVER, f"{WORKER}-0", note=expected)
    assert answers(outcome(space)) == sorted(job * 2)


def test_the_pods_get_their_runtime_scheduler_priority_and_labels(space):
    space.apply(
        manifest("RuntimeClass", "nvidia", "node.k8s.io/v1", handler=OTHER_RUNTIME),
        manifest("PriorityClass", "training", "scheduling.k8s.io/v1", value=77),
    )
    values = yaml.safe_load(snippets(PAGE, "yaml")[2])
    install(
        space, running(f"{HOROVODRUN} {python()}", **{**values, "schedulerName": OTHER_SCHEDULER})
    )
    assert answers(outcome(space)) == one_job(DRIVER, f"{WORKER}-0")
    pods = space.get("pods", "--selector=team=vision")
    assert [pod["spec"]["priority"] for pod in pods] == [77, 77]
    for pod in pods:
        assert container_id(pod) in node_of(space, pod).path(OTHER_RUNTIME_LOG).read_text()
    scheduled = space.get("events", "--field-selector=reason=Scheduled")
    assert [event["reportingComponent"] for event in scheduled] == [OTHER_SCHEDULER] * 2


@both_launchers
def test_on_the_hosts_network_each_pod_takes_a_node(space, launcher):
    enforce(space, "privileged")
    install(space, running(f"{launcher} {python()}", 2, slots=2, hostNetwork=True))
    log = outcome(space)
    names = [pod["spec"]["nodeName"] for pod in space.pods(DRIVER) + space.pods(WORKER)]
    assert sorted(names) == ["h1", "h2", "h3"]
    assert answers(log) == one_job(*(name for name in names for _ in range(2)))


def test_the_restricted_policy_does_refuse_a_pod(space):
    pod = manifest("Pod", "plain", spec={"containers": [{"name": "plain", "image": IMAGE}]})
    result = space.run("kubectl", "create", "--filename=-", stdin=json.dumps(pod))
    assert 'forbidden: violates PodSecurity "restricted' in result.stderr


def test_the_mpijobs_pods_are_admitted_and_train_a_model_with_workers_that_come_late(
    space, tmp_path
):
    mpijob = yaml.safe_load((CHECKOUT / "deploy/mpijob.yaml").read_text())
    keys = make_key(tmp_path, "-t", "ecdsa", "-b", "521", "-m", "PEM")
    launcher, others = objects_of(mpijob, space.name, *keys)
    space.apply(launcher, *(each for each in others if each["kind"] != "Pod"))
    space.await_log("mnist-launcher", "FAILED")
    space.apply(*others)
    apply, follow = snippets(PAGE, "sh")[2].split("\n", 1)
    assert apply == "kubectl apply --filename deploy/mpijob.yaml"
    assert accuracy(space.check("bash", "-euc", follow)) > 90
    assert space.statuses("mnist-launcher") == [0]


# What version v1 of the MPI Operator gives its launcher. Without -i, kubectl relays no input.
KUBEXEC = '#!/bin/sh\nset -x\npod=$1\nshift\nkubectl exec "$pod" -- /bin/sh -c "$*"\n'


class TestKubectlExec:
    """The launcher's pod starts ranks in two others. No pod has an account for its user."""

    @pytest.fixture(scope="class")
    @classmethod
    def space(cls, nodes):
        space = Namespace(nodes, "kubectl-exec")
        space.check("kubectl", "create", "namespace", space.name)
        eventually(lambda: space.get("serviceaccounts"), "the default service account")
        create = ["kubectl", "create"]
        space.check(*create, "role", "exec", "--verb=get,create", "--resource=pods,pods/exec")
        account = f"--serviceaccount={space.name}:default"
        space.check(*create, "rolebinding", "exec", "--role=exec", account)
        nodes[0].write(f"{SHARED}/kubexec.sh", KUBEXEC, 0o755)
        files = {"kubectl": str(programs() / "kubectl"), "kubexec": f"{SHARED}/kubexec.sh"}
        mounts = {"kubectl": "/usr/local/bin/kubectl", "kubexec": "/etc/mpi/kubexec.sh"}
        container = {
            "name": "main",
            "image": IMAGE,
            "command": ["sleep", "inf"],
            "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
        }
        pod = {
            "containers": [container],
            "securityContext": {"runAsUser": ARBITRARY_ID, "runAsGroup": 0},
            "volumes": [{"name": name, "hostPath": {"path": path}} for name, path in files.items()],
        }
        space.apply(*(manifest("Pod", name, spec=pod) for name in ("launcher", "pod-0", "pod-1")))
        space.check("kubectl", "wait", "--for=condition=ready", "--timeout=5m", "pods", "--all")
        return space

    @pytest.fixture(params=["kubectl", "kubexec.sh"])
    def horovodrun(self, request):
        """The words that start a launcher for two ranks, but for their program."""
        if request.param == "kubectl":
            launcher = "horovodrun --rsh 'kubectl exec -i {host} --'"
        else:
            launcher = "env OMPI_MCA_plm_rsh_agent=/etc/mpi/kubexec.sh horovodrun"
        return shlex.split(f"kubectl exec -i launcher -- {launcher} -np 2 -H pod-0,pod-1")

    @staticmethod
    def processes(space, pod):
        """The ids of the pod's live processes, by their names, but for its first one."""
        listing = space.run("kubectl", "exec", pod, "--", "sh", "-c", "exec cat /proc/[0-9]*/stat")
        found = re.findall(r"^(\d+) \((.*)\) [^Z]", listing.stdout, re.MULTILINE)
        assert ("1", "sleep") in found, listing.stderr
        return {name: pid for pid, name in found if pid != "1" and name != "cat"}

    def await_clean_pods(self, space):
        for pod in "launcher", "pod-0", "pod-1":
            eventually(lambda pod=pod: not self.processes(space, pod), f"a clean {pod}")

    def test_the_ranks_form_one_job(self, space, horovodrun):
        result = space.run(*horovodrun, "python", "-c", source())
        assert answers(result.stdout) == one_job("pod-0", "pod-1"), result.stderr
        assert (result.returncode, result.stderr) == (0, "")

    def test_much_input_and_output_cross_unchanged(self, space, horovodrun):
        lines = [f"{number} \t\x01\x04\x7f\u00e9~." for number in range(150_000)]
        output = space.check(*horovodrun, "cat", stdin="\n".join(lines) + "\n")
        assert output.split("\n")[:-1] == [f"[0]<stdout>:{line}" for line in lines]

    def test_a_failed_rank_ends_the_other_and_is_named(self, space, horovodrun):
        result = space.run(*horovodrun, "sh", "-c", "[ $HOROVOD_RANK = 1 ] || sleep inf; exit 7")
        assert result.returncode == 7
        assert "horovodrun: rank 1 on pod-1 exited with status 7\n" in result.stderr
        self.await_clean_pods(space)

    @pytest.mark.parametrize(
        ("pod", "process", "signal", "words", "count"),
        [
            ("launcher", "horovodrun", "TERM", "saved after 1", 2),
            ("launcher", "horovodrun", "KILL", "exit code 137", 1),
            ("pod-1", "hvd-agent", "KILL", "the agent on pod-1 failed", 1),
        ],
        ids=["launcher ends", "launcher dies", "agent dies"],
    )
    def test_a_signal_leaves_no_process(
        self, space, horovodrun, pod, process, signal, words, count
    ):
        command = space.command(*horovodrun, "--grace-period", 60, "python", "-c", source(SAVER))
        pipes = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        }
        with subprocess.Popen(**command, **pipes, text=True) as job:
            for _ in range(2):
                assert "training" in job.stdout.readline()
            pid = self.processes(space, pod)[process]
            space.check("kubectl", "exec", pod, "--", "sh", "-c", f"kill -s {signal} {pid}")
            output = job.stdout.read()
        assert output.count(words) == count, output
        self.await_clean_pods(space)

    def test_a_pod_that_does_not_exist_is_named_in_kubectls_words(self, space, horovodrun):
        result = space.run(*horovodrun[:-1], "pod-0,nope", "true")
        assert result.returncode == 1
        assert re.search(r'cannot start ranks on nope: .*nope\\?" not found', result.stderr)
