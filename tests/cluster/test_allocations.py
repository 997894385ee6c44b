"""The hosts and slots that horovodrun takes from real Slurm."""

import pytest
from lab.host import wait_until

REPORT = ["sh", "-c", "echo $HOROVOD_RANK/$HOROVOD_SIZE $(hostname)"]


def run_batch_job(host, asked, options, command):
    """Return the output of horovodrun, once the job has freed its nodes."""
    host.write("slots.sh", f'#!/bin/sh\nhorovodrun {options} "$@" >slots.log 2>&1\n')
    job = host.check(
        "sbatch", "--parsable", "-o", "/dev/null", *asked.split(), "slots.sh", *command
    )
    # sbatch --wait takes seconds to notice.
    wait_until(lambda: not host.check("squeue", "--noheader", "--jobs", job.strip()), "the job")
    return host.path("slots.log").read_text()


def assert_placed(output, hosts):
    names = hosts.split()
    expected = [f"[{n}]<stdout>:{n}/{len(names)} {name}" for n, name in enumerate(names)]
    assert sorted(output.splitlines()) == expected


@pytest.mark.parametrize(
    ("asked", "options", "hosts"),
    [
        ("-N2 -n3", "", "h1 h1 h2"),
        ("-N2 --gres=gpu:2", "", "h1 h1 h2 h2"),
        ("-N2 --gpus-per-node=3", "-np 4", "h1 h1 h1 h2"),
        ("-N2 -n3 --gpus-per-task=2", "", "h1 h1 h1 h1 h2 h2"),
        ("-N2 --gpus=5", "", "h1 h1 h1 h1 h2"),  # Slurm gives 4 and 1, not 3 and 2.
        ("-N2 --gpus=6", "", "h1 h1 h1 h1 h2 h2"),
        ("-w h1 --gpus=1 : -w h2 -n2", "", "h1 h2 h2"),
        ("-N2", "-np 5", "h1 h1 h1 h2 h2"),
        ("-N2 -n4", "-H h2:3", "h2 h2 h2"),
    ],
)
def test_a_batch_script_gets_the_slots_of_its_allocation(slurm_nodes, asked, options, hosts):
    assert_placed(run_batch_job(slurm_nodes[0], asked, options, REPORT), hosts)


@pytest.mark.parametrize(
    ("asked", "options", "hosts"),
    [("", "", "h2"), ("--gres=gpu:2", "", "h2 h2"), ("", "-np 3", "h2 h2 h2")],
)
def test_a_task_keeps_its_ranks_on_its_own_host(slurm_nodes, asked, options, hosts):
    task = ["salloc", "-N2", *asked.split(), "srun", "-N1", "-n1", "-w", "h2"]
    assert_placed(slurm_nodes[0].check(*task, "horovodrun", *options.split(), *REPORT), hosts)
