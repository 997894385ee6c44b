"""A real Kubernetes whose nodes are the test cluster's hosts. There is no route out of it."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import shlex
import subprocess
import time
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping, TypeVar

from lab.cluster import Cluster
from lab.host import CHECKOUT, HANG_GUARD, Host
from lab.kubernetes_node import image_store, own_cgroups, start_node
from lab.network import address_of
from lab.software import conda_environment

OTHER_SCHEDULER = "other-scheduler"  # A second profile of kube-scheduler.
SHARED = "/run/lab/shared"  # Every node has this folder.

_SERVER = address_of(1)
_PATIENCE = 5 * HANG_GUARD
_Result = TypeVar("_Result")
Manifest = Mapping[str, Any]


def programs() -> Path:
    """Return the folder with kubectl and the servers."""
    parts = (f"kubernetes-{part}=1.34" for part in ("server", "node", "client"))
    return conda_environment("kubernetes", *parts, "etcd", "coredns") / "bin"


def eventually(look: Callable[[], _Result | None], what: str) -> _Result:
    """Return the first true result. Each look may start kubectl, so there are few of them."""
    deadline = time.monotonic() + _PATIENCE
    while not (result := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited in vain for {what}")
        time.sleep(0.5)
    return result


class Namespace:
    """Runs kubectl and Helm on the first host, as an administrator whose default this is."""

    def __init__(self, nodes: list[Host], name: str) -> None:
        self.nodes, self.name = nodes, name
        settings = f"{SHARED}/kubeconfig-{name}"
        _write_kubeconfig(nodes[0], settings, name)
        path = f"{programs()}:{nodes[0].command()['env']['PATH']}"
        self._variables = {"KUBECONFIG": settings, "PATH": path, "HOME": "/tmp"}

    def command(self, *words: object, **variables: str) -> dict[str, Any]:
        """Return the arguments for `subprocess.Popen` that run a program in the checkout."""
        both = {**self._variables, **variables}
        return self.nodes[0].command(*words, root=True, cwd=CHECKOUT, variables=both)

    def run(
        self, *words: object, stdin: str = "", **variables: str
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            **self.command(*words, **variables),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=2 * _PATIENCE,
            check=False,
        )

    def check(self, *words: object, stdin: str = "", **variables: str) -> str:
        """Like `run`, but the program must succeed. Return its output."""
        result = self.run(*words, stdin=stdin, **variables)
        if result.returncode != 0:
            raise AssertionError(f"{words} failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def apply(self, *objects: Manifest) -> None:
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.check("kubectl", "apply", "--filename=-", stdin=listing)

    def get(self, kinds: str, *options: str) -> list[Any]:
        """Return the objects of these kinds, in the order of their names."""
        return list(json.loads(self.check("kubectl", "get", kinds, "-ojson", *options))["items"])

    def pods(self, job: str) -> list[Any]:
        return self.get("pods", f"--selector=job-name={job}")

    def log(self, job: str) -> str:
        """Return what the Job's one pod has written so far."""
        return self.run("kubectl", "logs", f"job/{job}").stdout

    def await_log(self, job: str, text: str, count: int = 1) -> None:
        def has_ended() -> bool:
            return any(_status(pod) is not None for pod in self.pods(job))

        eventually(lambda: self.log(job).count(text) >= count or has_ended(), text)
        assert self.log(job).count(text) >= count, self.log(job)

    def statuses(self, job: str, count: int = 1) -> list[int]:
        """Wait until the Job has this many pods and all have ended. Return their exit statuses."""

        def look() -> list[int] | None:
            ended = [status for pod in self.pods(job) if (status := _status(pod)) is not None]
            return ended if len(ended) >= count else None

        return eventually(look, f"the end of {job}")


def _status(pod: Manifest) -> int | None:
    if pod["status"]["phase"] not in ("Succeeded", "Failed"):
        return None
    containers = pod["status"].get("initContainerStatuses", []) + pod["status"].get(
        "containerStatuses", []
    )
    ends = [each["state"]["terminated"] for each in containers if "terminated" in each["state"]]
    return max((int(end["exitCode"]) for end in ends), default=-1)


@contextlib.contextmanager
def kubernetes(size: int) -> Iterator[list[Host]]:
    """Yield the nodes, once all can run pods. The first also runs the control plane."""
    folder = programs()
    image_store()  # This may take minutes, in which nothing needs to run.
    with contextlib.ExitStack() as stack:
        names = (f"roundel-lab-{os.getpid()}-h{number + 1}" for number in range(size))
        cgroups = [stack.enter_context(own_cgroups(name)) for name in names]
        hosts = stack.enter_context(Cluster(size, sshd=False)).hosts
        _start_control_plane(hosts, folder)
        for host, its_cgroups in zip(hosts, cgroups):
            start_node(host, hosts, its_cgroups, folder / "kubelet")
        default = Namespace(hosts, "default")

        def count_untainted() -> int:
            return sum(not node["spec"].get("taints") for node in default.get("nodes"))

        with _logs_on_timeout(hosts):
            eventually(lambda: count_untainted() == size, "the nodes")
        yield hosts


@contextlib.contextmanager
def _logs_on_timeout(hosts: list[Host]) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        logs = hosts[0].administer("tail -n 15 /run/node/*.log")
        raise TimeoutError(f"{error}\n{logs}") from None


def _start_control_plane(hosts: list[Host], folder: Path) -> None:
    host = hosts[0]

    def start(program: str, *options: str) -> None:
        command = shlex.join([str(folder / program), *options])
        host.administer(f"cd /run/node; setsid {command} &>{program}.log &")

    host.administer(
        f"mkdir /run/node; echo {secrets.token_hex()},admin,admin,system:masters >{SHARED}/tokens\n"
        "ssh-keygen -q -t rsa -b 2048 -m PEM -N '' -f /run/node/accounts.key"
    )
    kubeconfig, certificate = f"{SHARED}/kubeconfig", f"{SHARED}/apiserver.crt"
    _write_kubeconfig(host, kubeconfig, "default")
    start("etcd", "--data-dir=etcd", "--listen-client-urls=http://127.0.0.1:2379",
          "--advertise-client-urls=http://127.0.0.1:2379")  # fmt: skip
    start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        # The first address of the Services is the server's real one, so pods need no kube-proxy.
        f"--service-cluster-ip-range={address_of(0)}/24",
        f"--advertise-address={_SERVER}",
        "--secure-port=443",
        f"--cert-dir={SHARED}",
        f"--token-auth-file={SHARED}/tokens",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
        "--kubelet-preferred-address-types=InternalIP",
    )
    default = Namespace(hosts, "default")
    with _logs_on_timeout(hosts):
        eventually(lambda: default.run("kubectl", "get", "--raw=/readyz").stdout == "ok", "the API")

    start(
        "kube-controller-manager",
        f"--kubeconfig={kubeconfig}",
        f"--root-ca-file={certificate}",
        "--service-account-private-key-file=accounts.key",
        "--flex-volume-plugin-dir=volume-plugins",
        "--leader-elect=false",
        "--secure-port=0",
    )
    scheduler = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": kubeconfig},
        "leaderElection": {"leaderElect": False},
        "profiles": [{"schedulerName": "default-scheduler"}, {"schedulerName": OTHER_SCHEDULER}],
    }
    host.write("/run/node/scheduler.json", json.dumps(scheduler))
    start("kube-scheduler", "--config=scheduler.json", "--secure-port=0")
    # CoreDNS answers for the cluster alone, and forwards nothing.
    corefile = f". {{\n kubernetes cluster.local . {{\n kubeconfig {kubeconfig} lab\n }}\n}}\n"
    host.write("/run/node/Corefile", corefile)
    start("coredns")


def _write_kubeconfig(host: Host, path: str, namespace: str) -> None:
    token = host.path(f"{SHARED}/tokens").read_text().split(",")[0]
    cluster = {"server": f"https://{_SERVER}", "certificate-authority": f"{SHARED}/apiserver.crt"}
    context = {"cluster": "lab", "user": "admin", "namespace": namespace}
    settings = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "lab", "context": context}],
        "current-context": "lab",
    }
    host.write(path, json.dumps(settings), 0o600)
