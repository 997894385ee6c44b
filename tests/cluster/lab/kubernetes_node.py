"""Makes a host of the test cluster a node of Kubernetes, with containerd, crun and a kubelet."""

from __future__ import annotations

import contextlib
import json
import subprocess
from pathlib import Path
from typing import Iterator

from lab.host import Host
from lab.images import PAUSE_IMAGE, container_tools, image_archives, image_inputs
from lab.network import address_of
from lab.software import cached

OTHER_RUNTIME = "other"  # A handler for a RuntimeClass. It is crun too, and logs its arguments.
OTHER_RUNTIME_LOG = "/run/node/other-runtime.log"

_PLUGINS = """\
version = 2
disabled_plugins = [
  "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs",
  "io.containerd.snapshotter.v1.btrfs", "io.containerd.snapshotter.v1.devmapper",
  "io.containerd.snapshotter.v1.zfs", {more}
]
"""
_CRI = f"""\
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{PAUSE_IMAGE}"
  restrict_oom_score_adj = true # Lowering it takes a capability that root may lack.
  disable_apparmor = true
  disable_hugetlb_controller = true
  cni = {{bin_dir = "/usr/lib/cni", conf_dir = "/run/node/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options = {{BinaryName = "crun"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{OTHER_RUNTIME}]
  runtime_type = "io.containerd.runc.v2"
  options = {{BinaryName = "/run/node/other-runtime"}}
"""

# Removes these cgroups, with all below them, once its input has closed and they have emptied.
_REMOVE_CGROUPS = """
cat
for _ in {1..600}; do
  find "$@" -depth -type d -delete 2>/dev/null
  [[ $(ls -d "$@" 2>/dev/null) ]] || exit 0
  sleep 0.1
done
exit 1
"""


@contextlib.contextmanager
def own_cgroups(name: str) -> Iterator[list[Path]]:
    """Yield a new cgroup in each hierarchy. They go away even if this process is killed."""
    entries = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    root = Path("/sys/fs/cgroup")
    # Version 1 lets them be below ours, whose limits then hold. Version 2 does not.
    folders = [
        root / names.replace("name=", "") / path[1:] / name for _, names, path in entries if names
    ] or [root / name]
    remover = ["bash", "-c", _REMOVE_CGROUPS, "bash", *map(str, folders)]
    with subprocess.Popen(remover, stdin=subprocess.PIPE, start_new_session=True) as process:
        for folder in folders:
            folder.mkdir()
            if folder.is_relative_to(root / "cpuset"):  # A new one has no CPUs and no memory.
                for file in ("cpuset.cpus", "cpuset.mems"):
                    (folder / file).write_text((folder.parent / file).read_text())
        yield folders
    if process.returncode != 0:
        raise RuntimeError(f"processes are left in the cgroups {name}")


def start_node(host: Host, hosts: list[Host], cgroups: list[Path], kubelet: Path) -> None:
    """The first of `hosts` has the API server and the name server."""
    number = int(host.name[1:])
    for other in range(1, len(hosts) + 1):
        if other != number:
            host.administer(f"ip route add {_pod_network(other)} via {address_of(other)}")
    host.administer("mkdir -p /run/node/cni; echo 1 >/proc/sys/net/ipv4/ip_forward")
    addresses = {
        "type": "host-local",
        "subnet": _pod_network(number),
        "routes": [{"dst": "0.0.0.0/0"}],
    }
    bridge = {"type": "bridge", "isGateway": True, "ipam": addresses}
    files = {
        "cni/pods.conflist": json.dumps(
            {"cniVersion": "1.0.0", "name": "lab", "plugins": [bridge]}
        ),
        "containerd.toml": _PLUGINS.format(more="") + _CRI,
        "kubelet.json": json.dumps(_kubelet_settings()),
        "other-runtime": f'#!/bin/sh\necho "$@" >>{OTHER_RUNTIME_LOG}\nexec crun "$@"\n',
    }
    for name, text in files.items():
        host.write(f"/run/node/{name}", text, 0o755)
    join = "".join(f"echo $$ >{folder}/cgroup.procs\n" for folder in cgroups)
    boot = Path(__file__).with_name("boot_node.sh")
    arguments = f"{container_tools()} {image_store()} {kubelet} {address_of(number)}"
    start = f"exec unshare --mount --cgroup bash {boot} {arguments}"
    host.write("/run/node/start", join + start)
    host.administer("setsid bash -e /run/node/start &>/run/node/boot.log &")


def image_store() -> Path:
    """Return a /var/lib in which containerd has imported and unpacked our images."""

    def fill(folder: Path) -> None:
        folder.mkdir()
        script = f"""
            mount -t overlay -o lowerdir={container_tools()}/usr:/usr overlay /usr
            mount -t tmpfs tmpfs /run
            cat >/run/containerd.toml
            containerd --config /run/containerd.toml --root {folder}/containerd --log-level warn &
            until ctr --timeout 1s version &>/dev/null; do kill -0 $!; done
            for image in {image_archives()}/*.tar; do ctr -n k8s.io images import "$image"; done
            kill $! && wait
            # The layers are unpacked now, and their archives would take as much space again.
            find {folder}/containerd/*.content/blobs -size +10M -delete
        """
        isolated = ["unshare", "--mount", "--net", "--pid", "--kill-child", "--mount-proc"]
        settings = _PLUGINS.format(more='"io.containerd.grpc.v1.cri"')
        subprocess.run([*isolated, "bash", "-euc", script], input=settings, text=True, check=True)

    return cached("image-store", image_inputs(), fill)


def _pod_network(number: int) -> str:
    return f"10.88.{number}.0/24"


def _kubelet_settings() -> dict[str, object]:
    return {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        # Nothing outside the test cluster can reach the kubelet.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [address_of(1)],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "makeIPTablesUtilChains": False,
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        # However full this machine is, no pod is evicted and no image is removed.
        "evictionHard": {"memory.available": "0%"},
        "imageGCHighThresholdPercent": 100,
        "localStorageCapacityIsolation": False,
    }
