"""srun, mpirun, torchrun, Flux and PALS form one job without horovodrun."""

import stat
import struct
import sys

import pytest
from lab import HOME
from lab.host import wait_until
from rank_report import answers, one_job, program, source

ADDRESS_FILES = ".horovod/rendezvous"
MPIRUNS = {
    "Open MPI": ["mpirun.openmpi", "--bind-to", "none", "-H", "h1:2,h2:1", "-n", "3"],
    "MPICH": ["mpirun.mpich", "-hosts", "h1:2,h2:1", "-n", "3"],
}
every_mpirun = pytest.mark.parametrize("mpirun", MPIRUNS.values(), ids=MPIRUNS)

REJOIN = """
    for attempt in range(3):
        init()
        answer()
        shutdown()
"""
RANK_1_FAILS = """
    init()
    try:
        sum_of_ranks()
        if rank() == 1:
            sys.exit(7)
        sum_of_ranks()
    except HorovodInternalError as error:
        print(error, flush=True)
        time.sleep(float(sys.argv[1]))
"""


def address_files(host):
    return list(host.path(ADDRESS_FILES).glob("*"))


def as_srun_task(rank, size=2, **more):
    """The variables of a task, for ranks that a test starts one by one."""
    step = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(size)}
    return {**step, "SLURM_PROCID": str(rank), **more}


@pytest.mark.parametrize(
    ("options", "hosts"),
    [
        ("-N2 --ntasks-per-node=2", "h1 h1 h2 h2"),
        ("-N2 --ntasks-per-node=2 --distribution=cyclic", "h1 h2 h1 h2"),
        ("-w h2 -n3", "h2 h2 h2"),
        ("-w h2 -n1", "h2"),
    ],
)
def test_the_tasks_of_srun_are_one_job(slurm_nodes, options, hosts):
    h1 = slurm_nodes[0]
    output = h1.check("srun", *options.split(), *program())
    assert answers(output) == one_job(*hosts.split())
    assert address_files(h1) == []


def test_a_batch_script_is_no_task(slurm_nodes):
    h1 = slurm_nodes[0]
    h1.write("alone.py", source())
    h1.check("sbatch", "--wait", "-N2", "-n4", "-o", "alone.log", "--wrap", "python alone.py")
    assert answers(h1.path("alone.log").read_text()) == one_job("h1")


def test_steps_side_by_side_and_programs_in_turn_are_jobs_of_their_own(slurm_nodes):
    h1 = slurm_nodes[0]
    h1.write("step.py", source("init(); answer(sys.argv[1])"))
    step = "srun --overlap -N2 -n2 sh -c 'python step.py {0}1 && python step.py {0}2'"
    output = h1.check(
        "salloc", "-N2", "-n2", "sh", "-c", f"{step.format('a')} & {step.format('b')}; wait $!"
    )
    for note in ("a1", "a2", "b1", "b2"):
        assert [a for a in answers(output) if a.note == note] == one_job("h1", "h2", note=note)


def test_under_srun_the_job_can_form_again(slurm_nodes):
    output = slurm_nodes[0].check("srun", "-N2", "--ntasks-per-node=2", *program(REJOIN))
    assert answers(output) == sorted(one_job("h1", "h1", "h2", "h2") * 3)


@pytest.mark.parametrize("victim", [0, 1])
def test_under_srun_the_others_hear_of_a_death(slurm_nodes, victim):
    body = RANK_1_FAILS.replace("== 1", f"== {victim}").replace("sys.exit(7)", "os._exit(7)")
    result = slurm_nodes[0].run("srun", "-N2", "--ntasks-per-node=2", *program(body), 0)
    assert result.returncode == 7
    lines = result.stdout.splitlines()
    assert len(lines) == 3
    assert all(f"rank {victim}" in line for line in lines)


@pytest.mark.parametrize(("status", "cause"), [(0, "rank 1 on h2 lost"), (3, "or else of rank 0")])
def test_under_srun_a_set_hears_of_a_death_after_rank_0_has_left(slurm_nodes, status, cause):
    body = """
        import contextlib
        from horovod.common.process_sets import add_process_set
        from horovod.common.waiting import barrier
        init()
        rest = add_process_set([1, 2])
        if rank() == 0:
            sys.exit(int(sys.argv[1]))
        with contextlib.suppress(HorovodInternalError):
            barrier()
        try:
            barrier(rest)
            if rank() == 1:
                os._exit(0)
            barrier(rest)
        except HorovodInternalError as error:
            print(error)
    """
    result = slurm_nodes[0].run("srun", "-w", "h2", "-n3", *program(body), status)
    assert result.returncode == status
    assert cause in result.stdout


@every_mpirun
def test_the_ranks_of_mpirun_are_one_job_without_a_shared_directory(two_strangers, mpirun):
    output = two_strangers[0].check(*mpirun, *program(REJOIN))
    assert answers(output) == sorted(one_job("h1", "h1", "h2") * 3)


@every_mpirun
def test_mpirun_ends_the_job_when_a_rank_fails(two_strangers, mpirun):
    assert two_strangers[0].run(*mpirun, *program(RANK_1_FAILS), 1000).returncode == 7
    for host in two_strangers:
        wait_until(lambda host=host: not host.processes(), "the ranks to end")


def test_under_mpich_the_wait_for_a_rank_that_never_calls_init_has_an_end(two_strangers):
    body = program("init() if os.environ['PMI_RANK'] == '0' else time.sleep(1000)")
    result = two_strangers[0].run(
        *MPIRUNS["MPICH"], *body, variables={"HOROVOD_START_TIMEOUT": "1"}
    )
    assert result.returncode != 0
    assert "timed out waiting for every rank" in result.stderr


@every_mpirun
def test_under_mpirun_lists_of_ranks_are_jobs_of_their_own(two_strangers, mpirun):
    output = two_strangers[0].check(*mpirun, *program("init(comm=[2, 0]); answer()"))
    assert answers(output) == sorted(one_job("h2", "h1") + one_job("h1"))


@pytest.mark.parametrize(
    "order", ["from mpi4py import MPI; init()", "init(); from mpi4py import MPI"]
)
def test_a_program_may_use_mpi_itself(two_strangers, order):
    body = f"{order}; answer(MPI.COMM_WORLD.allreduce(10))"
    output = two_strangers[0].check(*MPIRUNS["Open MPI"], *program(body))
    assert answers(output) == one_job("h1", "h1", "h2", note=30)


@pytest.mark.parametrize("order", ["start(); init()", "init(); start()"])
def test_a_program_may_use_mpich_itself(two_strangers, order):
    body = f"""
        import ctypes
        mpi = ctypes.CDLL("libmpich.so.12", ctypes.RTLD_GLOBAL)
        start = lambda: mpi.MPI_Init(None, None)
        {order}
        count = ctypes.c_int()
        mpi.MPI_Comm_size(0x44000000, ctypes.byref(count))
        answer(count.value)
        mpi.MPI_Finalize()
    """
    output = two_strangers[0].check("mpirun.mpich", "-n", "2", *program(body))
    assert answers(output) == one_job("h1", "h1", note=2)


def test_each_part_of_a_split_communicator_is_a_job(two_strangers):
    body = """
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        for comm in world.Split(world.rank % 2, -world.rank), world:
            init(comm=comm)
            answer(comm is world)
            shutdown()
    """
    found = answers(two_strangers[0].check(*MPIRUNS["Open MPI"], *program(body)))
    parts = one_job("h2", "h1", note=False) + one_job("h1", note=False)
    assert set(found) == {*parts, *one_job("h1", "h1", "h2", note=True)}


def test_the_workers_of_torchrun_are_one_job(two_hosts):
    h1, h2 = two_hosts
    h1.write("worker.py", source())
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master_addr=h1"]
    with h2.started(*torchrun, "--node_rank=1", "--nproc_per_node=1", "worker.py") as second:
        output = h1.check(*torchrun, "--node_rank=0", "--nproc_per_node=2", "worker.py")
        output += second.communicate()[0].decode()
    assert answers(output) == one_job("h1", "h1", "h2")


def run_on_both(hosts, variables_of):
    with hosts[1].started(*program(), variables=variables_of(1)) as second:
        return (
            hosts[0].check(*program(), variables=variables_of(0)) + second.communicate()[0].decode()
        )


def test_the_tasks_of_flux_find_each_other_through_its_pmi(two_strangers):
    """Hydra stands in for Flux's shell, which speaks the same protocol."""
    as_flux = """
        exec env -u MPI_LOCALNRANKS FLUX_TASK_RANK=$PMI_RANK FLUX_JOB_SIZE=3 FLUX_JOB_NNODES=2 "$@"
    """
    output = two_strangers[0].check(*MPIRUNS["MPICH"], "sh", "-c", as_flux, "sh", *program(REJOIN))
    assert answers(output) == sorted(one_job("h1", "h1", "h2") * 3)


@pytest.mark.parametrize(
    ("rank", "variables"),
    [
        (
            "FLUX_TASK_RANK",
            {"FLUX_JOB_SIZE": "2", "FLUX_JOB_ID_PATH": "/\u0192D2e73NP/\u0192DCB6RV"},
        ),
        ("PALS_RANKID", {"PALS_APID": "7f3a", "PALS_LOCAL_SIZE": "1", "PMI_SIZE": "2"}),
        ("PALS_RANKID", {"PALS_APID": "7f3b", "PALS_LOCAL_SIZE": "1", "PALS_APINFO": "apinfo"}),
        ("RANK", {"WORLD_SIZE": "2", "HOROVOD_RENDEZVOUS_DIR": "meeting"}),
    ],
)
def test_tasks_with_the_variables_of_other_launchers_find_each_other(two_hosts, rank, variables):
    # The header of pals.h: a version, a size, and then the tables of profiles, commands and ranks.
    apinfo = struct.pack("iN" + "NNi" * 4, 5, 999, 40, 0, 4, 12, 0, 1, 12, 0, 2, 68, 0, 7)
    two_hosts[0].path("apinfo").write_bytes(apinfo)
    two_hosts[0].path("apinfo").chmod(0o644)
    output = run_on_both(two_hosts, lambda number: {**variables, rank: str(number)})
    assert answers(output) == one_job("h1", "h2")


def test_the_address_file_is_the_owners_alone_and_a_stale_one_misleads_nobody(two_hosts):
    h1, h2 = two_hosts
    with h1.started(*program(), variables=as_srun_task(0)):
        wait_until(
            lambda: [path for path in address_files(h1) if not path.suffix], "the address file"
        )
    (stale,) = address_files(h1)
    assert stat.S_IMODE(stale.stat().st_mode) == 0o600

    patient = as_srun_task(1, HOROVOD_GLOO_TIMEOUT_SECONDS="1")
    with h2.started(*program(), variables=patient) as early:
        assert b"still waiting for rank 0" in early.stderr.readline()
        output = h1.check(*program(), variables=as_srun_task(0))
        output += early.communicate()[0].decode()
    assert answers(output) == one_job("h1", "h2")
    assert address_files(h1) == []


def test_without_a_shared_directory_init_says_what_to_set_and_that_works(two_strangers):
    def run_both(**variables):
        h1, h2 = two_strangers
        with h2.started(*program(), variables=as_srun_task(1, **variables)) as second:
            first = h1.run(*program(), variables=as_srun_task(0, **variables))
            output, errors = second.communicate()
        return first.stdout + output.decode(), first.stderr, errors.decode()

    _, first, second = run_both(HOROVOD_START_TIMEOUT="1")
    assert "waiting for rank 1 to call init" in first
    assert f"{HOME}/{ADDRESS_FILES}" in second
    explicit = {
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": "h1",
        "HOROVOD_GLOO_RENDEZVOUS_PORT": "29400",
        "HOROVOD_SECRET": "swordfish",
    }
    assert all(name in second for name in (*explicit, "HOROVOD_RENDEZVOUS_DIR"))
    assert answers(run_both(**explicit)[0]) == one_job("h1", "h2")
