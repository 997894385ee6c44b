"""Under plain horovodrun, mpi4py sees the job's world: across hosts, and inside a task of srun."""

import sys

import pytest
from lab.host import wait_until
from mpi_libraries import VENDORS, mpi_variables
from rank_report import answers, one_job, program

THREE = ("horovodrun", "-np", "3", "-H", "h1:2,h2:1")
USES_MPI = """
    init()
    from mpi4py import MPI
    world = MPI.COMM_WORLD
    here = world.Split_type(MPI.COMM_TYPE_SHARED)
    assert (world.rank, here.rank, here.size) == (rank(), local_rank(), local_size())
    answer([MPI.get_vendor()[0], world.allgather(rank())])
"""


@pytest.fixture(params=VENDORS)
def vendor(request):
    return request.param


def test_the_world_spans_hosts(two_strangers, vendor):
    output = two_strangers[0].check(*THREE, *program(USES_MPI), variables=mpi_variables(vendor))
    assert answers(output) == one_job("h1", "h1", "h2", note=[vendor, [0, 1, 2]])


def test_two_names_for_one_machine_are_two_hosts(two_hosts, vendor):
    command = ("horovodrun", "-np", "4", "-H", "localhost:2,h1:2", *program(USES_MPI))
    found = answers(two_hosts[0].check(*command, variables=mpi_variables(vendor)))
    assert [each.note for each in found] == [[vendor, [0, 1, 2, 3]]] * 4


def test_communicators_make_jobs(two_strangers, vendor):
    body = """
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        for comm in world.Split(world.rank % 2, -world.rank), world:
            init(comm=comm)
            answer(comm is world)
            shutdown()
    """
    output = two_strangers[0].check(*THREE, *program(body), variables=mpi_variables(vendor))
    parts = one_job("h2", "h1", note=False) + one_job("h1", note=False)
    assert set(answers(output)) == {*parts, *one_job("h1", "h1", "h2", note=True)}


def test_without_a_world_a_communicator_is_refused_and_never_n_jobs(two_hosts):
    body = "from mpi4py import MPI; init(comm=MPI.COMM_WORLD)"
    variables = {"HOROVOD_MPI_WORLD": "0"}
    result = two_hosts[0].run("horovodrun", "-np", "2", *program(body), variables=variables)
    assert result.returncode == 1
    assert "to MPI this process is alone" in result.stderr


def test_a_host_that_leaves_without_mpi_finalize_ends_the_wait_in_it(two_strangers, vendor):
    body = "from mpi4py import MPI; MPI.COMM_WORLD.rank == 1 and os._exit(0)"
    command = ("horovodrun", "-np", "2", "-H", "h1:1,h2:1", *program(body))
    result = two_strangers[0].run(*command, variables=mpi_variables(vendor))
    assert result.returncode != 0
    if vendor == "Open MPI":  # MPICH may notice first that its peer has gone.
        assert "rank 1 on h2 exited without calling MPI_Finalize" in result.stderr
    for host in two_strangers:
        wait_until(lambda host=host: not host.processes(), "the ranks to end")
        assert list(host.path("/tmp").glob("hvd-pmix-*")) == []


@pytest.mark.parametrize("plugin", ["none", "pmi2", "pmix"])
def test_inside_a_task_of_srun_the_world_is_that_of_horovodrun(slurm_nodes, vendor, plugin):
    command = ("srun", f"--mpi={plugin}", "-w", "h2", "-n1", "horovodrun", "-np", "2")
    output = slurm_nodes[0].check(*command, *program(USES_MPI), variables=mpi_variables(vendor))
    assert answers(output) == one_job("h2", "h2", note=[vendor, [0, 1]])


@pytest.mark.parametrize(("vendor", "plugin"), [("Open MPI", "pmix"), ("MPICH", "pmi2")])
def test_inside_a_task_of_srun_ranks_without_a_world_are_alone(slurm_nodes, vendor, plugin):
    body = "init(); from mpi4py import MPI; answer(MPI.COMM_WORLD.size)"
    command = ("srun", f"--mpi={plugin}", "-w", "h2", "-n1", "horovodrun", "-np", "2")
    variables = {**mpi_variables(vendor), "HOROVOD_MPI_WORLD": "0"}
    output = slurm_nodes[0].check(*command, *program(body), variables=variables)
    assert answers(output) == one_job("h2", "h2", note=1)


def test_inside_a_task_of_srun_one_rank_can_start_mpi(slurm_nodes):
    command = ("srun", "-w", "h2", "-n1", "horovodrun", "-np", "1", *program(USES_MPI))
    assert answers(slurm_nodes[0].check(*command)) == one_job("h2", note=["Open MPI", [0]])


def test_inside_a_task_of_srun_a_child_of_a_rank_is_alone(slurm_nodes):
    body = """
        import subprocess
        from mpi4py import MPI
        init()
        child = [sys.executable, "-c", "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"]
        answer(int(subprocess.check_output(child)))
    """
    command = ("srun", "-w", "h2", "-n1", "horovodrun", "-np", "2", *program(body))
    assert answers(slurm_nodes[0].check(*command)) == one_job("h2", "h2", note=1)


def test_the_world_spans_the_nodes_of_an_allocation(slurm_nodes, vendor):
    command = ("salloc", "-N2", "-n2", "horovodrun", *program(USES_MPI))
    output = slurm_nodes[0].check(*command, variables=mpi_variables(vendor))
    assert answers(output) == one_job("h1", "h2", note=[vendor, [0, 1]])


def test_the_port_of_a_rank_serves_only_the_jobs_own_user(two_hosts):
    h1 = two_hosts[0]
    tell = 'echo "$PMI_PORT $PMI_ID"; exec sleep 1000'
    call = """if True:
        import contextlib, socket, sys
        with socket.create_connection(sys.argv[1].split(":")) as agent:
            with contextlib.suppress(ConnectionError):
                agent.sendall(f"cmd=initack pmiid={sys.argv[2]}\\n".encode())
                print(agent.recv(11).decode(), end="")
    """
    with h1.started("horovodrun", "-np", "2", "sh", "-c", tell) as job:
        address = job.stdout.readline().decode().split(":", 1)[1].split()
        assert h1.check(sys.executable, "-c", call, *address, other_user=True) == ""
        assert h1.check(sys.executable, "-c", call, *address) == "cmd=initack"
    wait_until(lambda: not h1.processes(), "the ranks to end")
