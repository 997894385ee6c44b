"""Job scripts as people have them, and those of the manual, run unchanged."""

import os
import re
import sys
from pathlib import Path

import pytest
from doc_snippets import snippets
from lab import CHECKOUT, HOME, Cluster
from lab.host import wait_until
from rank_report import answers, one_job, program, source

JOBS = CHECKOUT / "docs/guides/jobs"


def as_pbs_job(host, *nodes):
    host.write("nodes", "".join(f"{node}\n" for node in nodes))
    return {
        "PBS_JOBID": "41.server",
        "PBS_ENVIRONMENT": "PBS_BATCH",
        "PBS_NODEFILE": f"{HOME}/nodes",
        "PBS_O_WORKDIR": HOME,
    }


@pytest.fixture(scope="module")
def infiniband_nodes():
    """h1 and h2, which also answer to node01 and node03, and have an ib0 beside their eth0."""
    with Cluster(2) as cluster:
        cluster.connect(["ib0", "ib0"])
        for host in cluster.hosts:
            host.administer("sed -i 's/ h1$/ h1 node01/; s/ h2$/ h2 node03/' /etc/hosts")
        cluster.hosts[0].write(
            "train.py", source("init(); answer(os.environ['NCCL_SOCKET_IFNAME'])")
        )
        yield cluster.hosts


def test_two_pbs_nodes_with_a_named_interface(infiniband_nodes):
    h1 = infiniband_nodes[0]
    line = (
        'horovodrun --verbose --gloo --gloo-timeout-seconds=90 --network-interface="ib0" -np 2 '
        "-H node01:1,node03:1 python train.py 2>&1 | tee -a log.txt"
    )
    h1.check("bash", "-o", "pipefail", "-c", line, variables=as_pbs_job(h1, "node01", "node03"))
    log = h1.path("log.txt").read_text()
    assert answers(log) == one_job("h1", "h2", note="ib0")
    assert "node03 through ib0 (10.77.1.2)" in log


def test_one_node_with_a_named_interface_and_a_variable(infiniband_nodes):
    line = (
        'horovodrun --verbose --gloo --network-interface="ib0" -np 2 -H localhost:2 '
        "NCCL_SOCKET_IFNAME=ib0 python train.py"
    )
    assert answers(infiniband_nodes[0].check("bash", "-c", line)) == one_job("h1", "h1", note="ib0")


def test_one_slurm_task_whose_openmp_threads_are_bound(slurm_nodes):
    h1 = slurm_nodes[0]
    # OpenMP binds the first thread to the first of its places, as it does in PyTorch.
    train = """
        import ctypes
        ctypes.CDLL("libgomp.so.1").omp_get_max_threads()
        init()
        answer(sorted(os.sched_getaffinity(0)))
    """
    h1.write("train.py", source(train))
    h1.write(
        "bound.sh",
        "#!/bin/bash\n"
        "#SBATCH --ntasks=1 --cpus-per-task=32 --nodelist=h2 --output=bound.log\n"
        "export OMP_NUM_THREADS=32 OMP_PLACES=cores OMP_PROC_BIND=true\n"
        "srun horovodrun -np 2 python train.py\n",
    )
    h1.check("sbatch", "--wait", "bound.sh")
    found = answers(h1.path("bound.log").read_text())
    assert [answer._replace(note=None) for answer in found] == one_job("h2", "h2")
    if len(os.sched_getaffinity(0)) > 1:
        assert set(found[0].note).isdisjoint(found[1].note)


def test_mpiexec_in_kubernetes_images_that_share_no_directory():
    with Cluster(2, shared_home=False) as cluster:
        for host in cluster.hosts:
            host.write("train.py", source())
            host.write(".bashrc", f"PATH={Path(sys.executable).parent}:$PATH\n")
        h1 = cluster.hosts[0]
        h1.write("hostfile", "h1 slots=1\nh2 slots=1\n")
        line = (
            "mpiexec -n 2 --hostfile hostfile --allow-run-as-root --tag-output "
            "sh -c 'python train.py'"
        )
        # Debian's mpiexec is whichever MPI has priority on this machine.
        h1.administer("ln -sf /usr/bin/mpiexec.openmpi /etc/alternatives/mpiexec")
        assert answers(h1.check("bash", "-c", line)) == one_job("h1", "h2")


def test_the_manuals_slurm_script_needs_no_ssh_and_passes_the_warning_on(slurm_nodes):
    h1 = slurm_nodes[0]
    train = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        init()
        answer(os.environ["CUDA_VISIBLE_DEVICES"])
        signal.sigwait([signal.SIGUSR1])
        print("saved")
    """
    h1.write("train.py", source(train))
    with h1.started("sbatch", "--wait", "--parsable", JOBS / "train.slurm") as sbatch:
        wait_until(lambda: h1.check("squeue", "--noheader", "--name=train.slurm"), "the job")
        job = h1.check("squeue", "--noheader", "--name=train.slurm", "--format=%i").strip()
        log = h1.path(f"train-{job}.log")
        wait_until(lambda: log.exists() and len(answers(log.read_text())) == 8, "the ranks")
        h1.check("scancel", "--batch", "--signal=USR1", job)
        assert sbatch.wait() == 0
    assert answers(log.read_text()) == one_job(*["h1"] * 4, *["h2"] * 4, note="0,1,2,3")
    assert log.read_text().count("saved") == 8


def test_the_manual_shows_its_job_scripts_as_they_are():
    scripts = [(JOBS / name).read_text() for name in ("train.slurm", "train.pbs")]
    assert snippets("guides/schedulers.md", "bash") == scripts


def test_the_manuals_pbs_script(two_hosts):
    h1 = two_hosts[0]
    h1.write("train.py", source())
    variables = as_pbs_job(h1, *["h1"] * 4, *["h2"] * 4)
    output = h1.check("bash", JOBS / "train.pbs", cwd="/", variables=variables)
    assert answers(output) == one_job(*["h1"] * 4, *["h2"] * 4)


def test_a_slurm_allocation_of_tasks_gives_the_hosts_and_slots(slurm_nodes):
    salloc = ("salloc", "-N2", "--ntasks-per-node=2", "horovodrun")
    assert answers(slurm_nodes[0].check(*salloc, *program())) == one_job("h1", "h1", "h2", "h2")
    spread = slurm_nodes[0].check(*salloc, "-np", 6, *program())
    assert answers(spread) == one_job(*["h1"] * 3, *["h2"] * 3)


def test_an_lsf_allocation_is_used_unless_hosts_are_named(two_hosts):
    lsf = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "h1 2 h2 2"}
    output = two_hosts[0].check("horovodrun", *program(), variables=lsf)
    assert answers(output) == one_job("h1", "h1", "h2", "h2")
    output = two_hosts[0].check("horovodrun", "-np", 2, "-H", "h2:2", *program(), variables=lsf)
    assert answers(output) == one_job("h2", "h2")


def test_host_lists_as_people_write_them(two_hosts):
    h1 = two_hosts[0]
    assert answers(h1.check("horovodrun", "-np", 2, "-H", "h1,h2,", *program())) == one_job(
        "h1", "h2"
    )
    h1.write("hosts", "# The lab\r\n\r\nh1\r\n10.77.0.2 slots=2\r\n")
    output = h1.check("horovodrun", "-np", 3, "--hostfile", "hosts", *program())
    assert answers(output) == one_job("h1", "h2", "h2")
    h1.write("hosts", "h1\nh2 slots=x\n")
    result = h1.run("horovodrun", "-np", 2, "--hostfile", "hosts", "true")
    assert result.returncode == 2
    assert re.search(r"hosts(:|, line )2\b", result.stderr)


def test_mnist_across_two_hosts(two_hosts):
    example = CHECKOUT / "examples/pytorch_mnist.py"
    command = ("horovodrun", "-np", 3, "-H", "h1:2,h2:1", "python", example, "--epochs", 2)
    output = two_hosts[0].check(*command, variables={"OMP_NUM_THREADS": "1"})
    assert float(re.search(r"([\d.]+)%\n$", output)[1]) >= 90
