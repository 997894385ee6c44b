"""Slurm with munge: the controller on the first host, and every host a node."""

from __future__ import annotations

import secrets
import subprocess
from pathlib import Path
from typing import Sequence

from lab.host import Host, wait_until
from lab.software import cached, debian_root

_CONFIG = """\
ClusterName=lab
SlurmctldHost={controller}
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile=/run/slurm/slurmctld.log
SlurmdLogFile=/run/slurm/slurmd.log
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName={nodes} CPUs={cpus} RealMemory=64000 Gres=gpu:a100:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""

# Slurm's programs and plug-ins load their libraries from the root, and still see the host's files.
_RELOCATE = """
    mkdir -p "$folder"/{bin,sbin}
    libraries=$root/usr/lib/$(uname -m)-linux-gnu
    for package in slurm-client slurmctld slurmd; do
      for file in $(chroot "$root" dpkg --listfiles $package | grep -E '^/usr/s?bin/'); do
        cp "$root$file" "$root/tmp/program"
        loader=$(chroot "$root" patchelf --print-interpreter /tmp/program 2>/dev/null) || continue
        chroot "$root" patchelf --set-interpreter "$libraries/${loader##*/}" \\
          --force-rpath --set-rpath "$libraries/slurm-wlm:$libraries" /tmp/program
        file=${file%-wlm}
        mv "$root/tmp/program" "$folder${file#/usr}"
      done
    done
    cp -rL "$libraries/slurm-wlm" "$root/tmp/plugins"
    chroot "$root" sh -c 'patchelf --remove-rpath /tmp/plugins/*.so'
    mv "$root/tmp/plugins" "$folder/plugins"
"""


def slurm_of_debian(suite: str) -> Path:
    """Return the Slurm of another release of Debian, as `software` for a Cluster."""
    root = debian_root(f"slurm-{suite}", suite, "slurmctld", "slurmd", "slurm-client", "patchelf")

    def relocate(folder: Path) -> None:
        script = f"root={root} folder={folder}\n{_RELOCATE}"
        subprocess.run(["bash", "-euc", script], check=True)

    return cached(f"slurm-{suite}-programs", _RELOCATE, relocate)


def start_slurm(
    hosts: Sequence[Host],
    cpus: int = 32,
    gpus: int = 4,
    software: Path | None = None,
    tracking: str = "linuxproc",
) -> None:
    """Each node claims these CPUs and GPUs, whatever the machine has. A GPU is an empty device.

    `software` is the result of `slurm_of_debian`, if the cluster was given one.
    """
    nodes = ",".join(host.name for host in hosts)
    config = _CONFIG.format(
        controller=hosts[0].name, nodes=nodes, cpus=cpus, gpus=gpus, tracking=tracking
    )
    config += f"PluginDir={software}/plugins" if software else ""
    # Version 2 of cgroups would want systemd, and Debian 12's Slurm cannot do without any.
    cgroups = "disabled" if software else "cgroup/v1"
    key = secrets.token_hex(32)
    for host in hosts:
        host.administer(f"""
            mkdir -p /etc/slurm /run/munge /run/slurm/{{state,spool}}
            cat >/etc/slurm/slurm.conf <<<'{config}'
            cat >/etc/slurm/cgroup.conf <<<CgroupPlugin={cgroups}
            for gpu in $(seq 0 {gpus - 1}); do mknod /run/slurm/gpu$gpu c 1 3; done
            echo 'Name=gpu Type=a100 File=/run/slurm/gpu[0-{gpus - 1}]' >/etc/slurm/gres.conf
            cd /run/munge
            (umask 077; echo {key} >key)
            munged --force --key-file=$PWD/key --log-file=$PWD/log --seed-file=$PWD/seed
        """)
    hosts[0].administer("slurmctld")
    for host in hosts:
        host.administer("slurmd")

    def are_idle() -> bool:
        states = hosts[0].run("sinfo", "--noheader", "--Node", "--format=%T").stdout
        return states.split() == ["idle"] * len(hosts)

    wait_until(are_idle, "Slurm's nodes")
