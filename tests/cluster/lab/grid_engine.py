"""Grid Engine: the master on the first host, and every host an execution host."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from lab.host import Host, wait_until
from lab.software import unpacked_packages

# Debian's programs look for their files where the packages would install them.
_INSTALL = """
    for folder in usr/lib usr/share; do
      mount -t overlay -o "lowerdir={files}/$folder:/$folder" overlay "/$folder"
    done
    mount -t tmpfs tmpfs /var/lib
    mount -t tmpfs tmpfs /var/spool
    cp -a {files}/var/lib/gridengine /var/lib
    mkdir -p /var/spool/gridengine/{{qmaster/job_scripts,spooldb,execd}} /run/gridengine
    printf 'sge_qmaster 6444/tcp\\nsge_execd 6445/tcp\\n' >>/etc/services
    common=/var/lib/gridengine/default/common
    mkdir -p $common
    sed s/sgeadmin/none/ /usr/share/gridengine/default-bootstrap >$common/bootstrap
    echo {master} >$common/act_qmaster
"""
# Jobs in the parallel environment `loose` may not start tasks with qrsh -inherit.
_CONFIGURE = """
    /usr/share/gridengine/scripts/init_cluster /var/lib/gridengine default \\
      /var/spool/gridengine/spooldb root
    sge_qmaster
    until qconf -sh; do sleep 0.1; done
    for host in {names}; do qconf -ah $host || true; qconf -as $host; done
    cd /run/gridengine
    cp /usr/share/gridengine/util/resources/pe/mpi mpi
    sed '/^pe_name/s/mpi/loose/; /^control_slaves/s/TRUE/FALSE/' mpi >loose
    qconf -Ap mpi
    qconf -Ap loose
    qconf -ssconf | sed -E 's/^(flush_(submit|finish)_sec).*/\\1 1/' >scheduler
    qconf -Msconf scheduler
    qconf -sq | sed -E 's/^qname .*/qname all.q/; s/^hostlist .*/hostlist {names}/
      s/^slots .*/slots {slots}/; s/^pe_list .*/pe_list mpi loose/
      s/^load_thresholds .*/load_thresholds NONE/; s|^shell .*|shell /bin/sh|' >queue
    qconf -Aq queue
"""


def grid_engine_files() -> Path:
    """Return the unpacked packages. Their folder `usr` is `software` for a Cluster."""
    parts = [f"gridengine-{part}" for part in ("client", "common", "exec", "master")]
    return unpacked_packages("grid-engine", *parts, "libjemalloc2")


def start_grid_engine(hosts: Sequence[Host], slots: int = 2) -> None:
    for host in hosts:
        host.administer(_INSTALL.format(files=grid_engine_files(), master=hosts[0].name))
    names = " ".join(host.name for host in hosts)
    hosts[0].administer(_CONFIGURE.format(names=names, slots=slots))
    for host in hosts:
        host.administer("sge_execd")
    wait_until(lambda: "-NA-" not in hosts[0].check("qstat", "-f"), "Grid Engine's hosts")
