"""The tests of Slurm that CI runs on Debian 12's version, and more, on three versions."""

# ruff: noqa: F401 Imported tests run here with this module's fixtures.
import pytest
from lab import Cluster
from lab.slurm import slurm_of_debian, start_slurm
from rank_report import answers, one_job, program
from test_allocations import (
    run_batch_job,
    test_a_batch_script_gets_the_slots_of_its_allocation,
    test_a_task_keeps_its_ranks_on_its_own_host,
)
from test_job_scripts import (
    test_a_slurm_allocation_of_tasks_gives_the_hosts_and_slots,
    test_one_slurm_task_whose_openmp_threads_are_bound,
    test_the_manuals_slurm_script_needs_no_ssh_and_passes_the_warning_on,
)
from test_mpi_world import test_the_world_spans_the_nodes_of_an_allocation, vendor
from test_other_launchers import (
    test_a_batch_script_is_no_task,
    test_steps_side_by_side_and_programs_in_turn_are_jobs_of_their_own,
    test_the_tasks_of_srun_are_one_job,
    test_under_srun_the_job_can_form_again,
    test_under_srun_the_others_hear_of_a_death,
)
from test_remote_processes import (
    test_scancel_reaches_each_rank_once_whichever_steps_it_signals,
    test_srun_gives_the_agent_the_whole_share_of_its_node,
)

REPORTS_GPUS = program("init(); answer(os.environ.get('CUDA_VISIBLE_DEVICES'))")


@pytest.fixture(scope="module", params=[None, "trixie", "sid"], ids=["22.05", "24.11", "newest"])
def software(request):
    return slurm_of_debian(request.param) if request.param else None


def slurm_cluster(size, software):
    with Cluster(size, sshd=False, software=[software] if software else []) as cluster:
        start_slurm(cluster.hosts, software=software)
        yield cluster.hosts


@pytest.fixture(scope="module")
def slurm_nodes(software):
    yield from slurm_cluster(2, software)


@pytest.fixture(scope="module")
def three_nodes(software):
    yield from slurm_cluster(3, software)


def assert_a_rank_for_each_gpu(output, total):
    """Slurm chooses how to spread the GPUs, and tells each node's ranks which they have."""
    found = answers(output)
    assert [each._replace(note=None) for each in found] == one_job(*[it.host for it in found]), (
        output
    )
    assert len(found) == total, output
    assert all(each.local_size == len(each.note.split(",")) for each in found), output


@pytest.mark.parametrize(
    ("asked", "total"),
    [
        ("-N3 --gpus=7", 7),
        ("-N3 --gpus=a100:6", 6),
        ("-N3 --gpus=6 --ntasks-per-gpu=1 --mem-per-gpu=100", 6),
        ("-N3 -n6 --gpus-per-task=1", 6),
        ("-N3 -n4 -c3 --gpus-per-task=a100:2", 8),
        ("-N3 --gpus-per-node=a100:2", 6),
        ("-N3 --gres=gpu:2 --cpus-per-gpu=2", 6),
        ("-N1 -n2 --gpus-per-task=2", 4),
        ("-N1 --gres=gpu:2 --mem=5000 : -N2 -n5 --gpus-per-task=1 --mem=100", 7),
        ("-N1 --gpus=1 --mem=100 : -N1 --gpus=3 --mem=5000 : -N1 --gpus=2", 6),
    ],
)
@pytest.mark.parametrize("submit", ["sbatch", "salloc"])
def test_each_node_has_a_rank_for_each_of_its_gpus(three_nodes, submit, asked, total):
    h1 = three_nodes[0]
    if submit == "sbatch":
        output = run_batch_job(h1, asked, "", REPORTS_GPUS)
    else:
        output = h1.check("salloc", *asked.split(), "horovodrun", *REPORTS_GPUS)
    assert_a_rank_for_each_gpu(output, total)


def test_a_task_of_an_array_counts_only_its_own_gpus(three_nodes):
    output = run_batch_job(three_nodes[0], "--array=1 -N2 --gpus=5", "", REPORTS_GPUS)
    assert_a_rank_for_each_gpu(output, 5)


def test_an_exclusive_job_has_as_many_ranks_as_it_asked_for_gpus(three_nodes):
    output = run_batch_job(three_nodes[0], "-N2 --gpus=3 --exclusive", "", program())
    assert answers(output) == one_job("h1", "h1", "h2")


def test_a_task_gets_a_rank_for_each_of_its_own_gpus(three_nodes):
    task = "srun -w h2 -n1 --gpus-per-task=3 horovodrun"
    assert_a_rank_for_each_gpu(three_nodes[0].check(*task.split(), *REPORTS_GPUS), 3)


def test_the_parts_of_a_heterogeneous_job_without_gpus_give_their_tasks(three_nodes):
    output = run_batch_job(
        three_nodes[0], "-w h1 -n1 : -w h2,h3 --ntasks-per-node=2", "", program()
    )
    assert answers(output) == one_job("h1", "h2", "h2", "h3", "h3")


def test_the_tasks_of_a_heterogeneous_srun_are_one_job(three_nodes):
    parts = ["-w", "h1", "-n1", *program(), ":", "-w", "h2", "-n2", *program()]
    assert answers(three_nodes[0].check("srun", *parts)) == one_job("h1", "h2", "h2")
