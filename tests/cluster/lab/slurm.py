"""Slurm with munge: the controller on the first host, and every host a node."""

from __future__ import annotations

import secrets
from typing import Sequence

from lab.host import Host, wait_until

_CONFIG = """\
ClusterName=lab
SlurmctldHost={controller}
SlurmUser=root
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldLogFile=/run/slurm/slurmctld.log
SlurmdLogFile=/run/slurm/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName={nodes} CPUs={cpus} Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""


def start_slurm(hosts: Sequence[Host], cpus: int = 32, gpus: int = 4) -> None:
    """Each node claims these CPUs and GPUs, whatever the machine has. A GPU is an empty device."""
    nodes = ",".join(host.name for host in hosts)
    config = _CONFIG.format(controller=hosts[0].name, nodes=nodes, cpus=cpus, gpus=gpus)
    key = secrets.token_hex(32)
    for host in hosts:
        host.administer(f"""
            mkdir -p /etc/slurm /run/munge /run/slurm/{{state,spool}}
            cat >/etc/slurm/slurm.conf <<<'{config}'
            # Version 2 would want systemd.
            echo CgroupPlugin=cgroup/v1 >/etc/slurm/cgroup.conf
            for gpu in $(seq 0 {gpus - 1}); do mknod /run/slurm/gpu$gpu c 1 3; done
            echo 'Name=gpu File=/run/slurm/gpu[0-{gpus - 1}]' >/etc/slurm/gres.conf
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
