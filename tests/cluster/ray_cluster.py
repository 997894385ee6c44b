"""Ray on two hosts that have the same host name, and a driver on the first.

Ray tries outside addresses by itself, so it is only ever started in the test cluster.
"""

import contextlib
import os
import secrets
import signal
import time

from driver_process import DriverProcess, job_processes
from lab import HOME, Cluster
from lab.host import wait_until
from lab.network import address_of

HEAD, SECOND = address_of(1), address_of(2)
ADDRESS, CLIENT_ADDRESS = f"{HEAD}:6379", f"ray://{HEAD}:10001"
HOST_NAME = "twin"
GPUS = ["4", "5", "6"]  # They exist only by name.
VARIABLES = {
    "RAY_ADDRESS": ADDRESS,
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": "0",
    # Its handlers now and then abort the server that Ray forks for a client (Ray issue 63202).
    "GRPC_ENABLE_FORK_SUPPORT": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # It would judge by what other tests use.
    "OMP_NUM_THREADS": "1",  # The nodes claim more CPUs than the machine may have.
    "CUDA_VISIBLE_DEVICES": ",".join(GPUS),
}
_SCRIPT_SECONDS = 600
_NODE = ["--num-cpus=2", f"--num-gpus={len(GPUS)}", "--object-store-memory=80000000"]


class RayCluster(contextlib.ExitStack):
    """Each node has two CPUs. The second is there only on request.

    The host name leads to loopback, as on Debian, unless `resolves_to_own_address`. A driver on Ray
    2.3 needs that, because it tells the other nodes the address of its host name.
    """

    def __init__(self, resolves_to_own_address=False):
        super().__init__()
        self._has_second = False
        with contextlib.ExitStack() as undo:
            self.hosts = undo.enter_context(Cluster(2, sshd=False)).hosts
            for host, own in zip(self.hosts, (HEAD, SECOND)):
                address = own if resolves_to_own_address else "127.0.1.1"
                host.administer(f"hostname {HOST_NAME}; echo {address} {HOST_NAME} >>/etc/hosts")
            head = ["--head", "--include-dashboard=false", "--ray-client-server-port=10001"]
            self._start_node(self.hosts[0], HEAD, *head)
            self.driver = DriverProcess(self.hosts[0], variables=VARIABLES)
            undo.callback(self.driver.close)
            self.driver.call(lambda: str(__import__("ray").init()))
            self.push(undo.pop_all())

    def resize(self, count):
        if count == 2 and not self._has_second:
            self._start_node(self.hosts[1], SECOND, f"--address={ADDRESS}")
        elif count == 1 and self._has_second:
            self.kill_second_node()
        self._has_second = count == 2
        self.await_idle()

    def kill_second_node(self):
        self._has_second = False
        for process in self.hosts[1].processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)

    def run_script(self, source, *launcher):
        """Runs a program of its own in a new folder. Returns that folder, and all the output."""
        head, name = self.hosts[0], secrets.token_hex(4)
        head.check("mkdir", name)
        head.write(f"{name}/train.py", source)
        options = {"cwd": f"{HOME}/{name}", "variables": VARIABLES}
        with head.started(*launcher, "python", "train.py", **options) as program:
            output = b"".join(program.communicate(timeout=_SCRIPT_SECONDS)).decode()
        assert program.returncode == 0, output
        self.await_idle()
        return head.path(name), output

    def await_idle(self):
        """Fails if a job has left a process, an actor or a placement group."""
        for host in self.hosts:
            wait_until(lambda host=host: not leftovers(host), f"the job's processes on {host.name}")
        cpus = 4 if self._has_second else 2

        def await_free_cpus():
            import ray

            deadline = time.monotonic() + 60
            while (
                not ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"] == cpus
            ):
                assert time.monotonic() < deadline, ray.available_resources()
                time.sleep(0.05)

        self.driver.call(await_free_cpus)

    @staticmethod
    def _start_node(host, address, *options):
        start = ["ray", "start", "--disable-usage-stats", f"--node-ip-address={address}"]
        # Its daemons would keep our pipes open.
        script = '"$@" >/tmp/ray.log 2>&1 || { cat /tmp/ray.log; exit 1; }'
        host.check("sh", "-c", script, "sh", *start, *_NODE, *options, variables=VARIABLES)


def leftovers(host):
    """Ray puts the name of an actor's class, or of a running task, into its process's title."""
    marks = ("ray::Worker", "ray::Coordinator", "ray::AgentHost")
    titled = [each for each in host.processes() if " ".join(each.arguments).startswith(marks)]
    return [*titled, *job_processes(host)]
