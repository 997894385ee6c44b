"""Ranks that use MPI themselves, on one host, with the real Open MPI and MPICH."""

import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from launcher_harness import HOROVODRUN, hear, last_line, lines_of, run, shell, started, survivors
from mpi_libraries import VENDORS, mpi_variables
from own_job import clean_environment

# Neither library then opens a network interface.
SHARED_MEMORY_ONLY = {"OMPI_MCA_btl": "self,vader", "UCX_TLS": "self,sm"}
PRELUDE = """\
import os, signal, subprocess, sys, time
rank = int(os.environ["HOROVOD_RANK"])
def start():
    global MPI, world
    from mpi4py import MPI
    world = MPI.COMM_WORLD
def show():
    start()
    os.write(1, f"{world.rank} of {world.size}: {world.allreduce(world.rank + 1)}\\n".encode())
"""
PAIR = [b"0 of 2: 3", b"1 of 2: 3"]
ALONE = b"0 of 1: 1"


def program(source="show()"):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


def settings(vendor="Open MPI", **more):
    return clean_environment(**mpi_variables(vendor), **SHARED_MEMORY_ONLY, **more)


def outputs(result):
    assert result.returncode == 0, result.stderr.decode()
    return [lines_of(result.stdout, rank) for rank in range(2)]


@pytest.fixture(params=VENDORS)
def vendor(request):
    return request.param


def test_mpi_sees_the_ranks_of_the_job_and_leaves_nothing_behind(vendor, tmp_path):
    source = """
        cpus = os.sched_getaffinity(0)
        start()
        here = world.Split_type(MPI.COMM_TYPE_SHARED)
        print(MPI.get_vendor()[0], world.rank, world.allgather(rank), here.size)
        assert os.sched_getaffinity(0) == cpus
    """
    result = run("-np", "3", *program(source), env=settings(vendor, TMPDIR=str(tmp_path)))
    assert (result.returncode, result.stderr) == (0, b"")
    for rank in range(3):
        assert lines_of(result.stdout, rank) == [f"{vendor} {rank} [0, 1, 2] 3".encode()]
    assert list(tmp_path.iterdir()) == []


def test_ranks_can_share_a_file_through_mpi(vendor, tmp_path):
    source = """
        start()
        file = MPI.File.Open(world, "log", MPI.MODE_WRONLY | MPI.MODE_CREATE)
        file.Set_atomicity(True)
        file.Write_shared(b"%d\\n" % rank)
        file.Close()
    """
    outputs(run("-np", "2", *program(source), env=settings(vendor), cwd=tmp_path))
    assert sorted((tmp_path / "log").read_text().split()) == ["0", "1"]


def test_a_job_of_the_whole_world_is_watched_by_the_launcher():
    source = """
        from horovod.common.life_cycle import init
        from horovod.common.waiting import barrier
        start()
        init(comm=world.Dup())
        time.sleep(1000) if rank else barrier()
    """
    variables = settings("MPICH", HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1")
    result = run("-np", "2", *program(source), env=variables)
    assert "the job stalled" in last_line(result.stderr)


def test_programs_in_turn_each_get_the_world_through_a_wrapper_that_closes_descriptors(vendor):
    wrapper = program("for _ in range(2): subprocess.run(sys.argv[1:], check=True)")
    result = run("-np", "2", *wrapper, *program(), env=settings(vendor))
    assert outputs(result) == [[line] * 2 for line in PAIR]


def test_a_child_of_a_rank_is_alone(vendor):
    source = """
        start()
        from horovod.common.life_cycle import init
        init()
        if rank == 1:
            subprocess.run(sys.argv[1:], check=True)
        show()
    """
    result = run("-np", "2", *program(source), *program(), env=settings(vendor))
    assert outputs(result) == [[PAIR[0]], [ALONE, PAIR[1]]]


def test_a_child_that_open_mpi_takes_for_its_rank_is_refused_and_the_job_goes_on():
    source = "start(); assert rank == 0 or subprocess.run(sys.argv[1:]).returncode; show()"
    result = run("-np", "2", *program(source), *program(), env=settings())
    assert outputs(result) == [[line] for line in PAIR]
    assert b"rank 1 on localhost: a second process of that rank" in result.stderr


@pytest.mark.parametrize("inner", ["horovodrun", "mpirun"])
def test_a_launcher_that_a_rank_starts_makes_a_world_of_its_own(vendor, inner):
    launcher = {
        "Open MPI": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe"],
        "MPICH": ["mpirun.mpich"],
    }[vendor]
    command = [*([HOROVODRUN] if inner == "horovodrun" else launcher), "-np", "2", *program()]
    outer = program("if rank: subprocess.run(sys.argv[1:], check=True)")
    _, lines = outputs(run("-np", "2", *outer, *command, env=settings(vendor)))
    assert sorted(line[-len(ALONE) :] for line in lines) == PAIR


@pytest.mark.parametrize(
    ("options", "variables"),
    [((), {"HOROVOD_MPI_WORLD": "0"}), (("--min-np", "2", "-H", "localhost:1,127.0.0.1:1"), {})],
    ids=["turned off", "elastic"],
)
def test_without_a_world_each_rank_is_alone_even_under_another_launcher(vendor, options, variables):
    outer = [HOROVODRUN, "-np", "2", *options, *program()]
    source = f"if rank: subprocess.run(sys.argv[1:], env={{**os.environ, **{variables}}})"
    _, lines = outputs(run("-np", "2", *program(source), *outer, env=settings(vendor)))
    assert [line[-len(ALONE) :] for line in lines if b" of " in line] == [ALONE] * 2


def test_ranks_inherit_settings_of_mpi_but_no_identity():
    identity = ["PMI_FD", "PMI_RANK", "PMIX_RANK", "PMIX_SERVER_URI2", "OMPI_COMM_WORLD_SIZE"]
    variables = dict.fromkeys([*identity, "PMIX_MCA_gds", "OMPI_MCA_pml"], "7")
    result = run("-np", "2", "env", env=clean_environment(**variables))
    for lines in outputs(result):
        kept = {line[:-2].decode() for line in lines if line.endswith(b"=7")}
        assert kept & set(variables) == {"PMIX_MCA_gds", "OMPI_MCA_pml"}


def test_mpich_is_told_its_protocol_unless_the_command_assigns_another():
    show = ("printenv", "MPIR_CVAR_PMI_VERSION")
    assert outputs(run("-np", "2", *show)) == [[b"1"]] * 2
    assert outputs(run("-np", "2", "MPIR_CVAR_PMI_VERSION=x", *show)) == [[b"x"]] * 2


@pytest.mark.parametrize(("code", "status"), [(7, 7), (0, 1)])
def test_an_abort_ends_the_job_though_a_wrapper_would_go_on(vendor, code, status):
    aborting = program(f"start(); world.Abort({code}) if rank else time.sleep(1000)")
    result = run("-np", "2", *shell('"$@"; sleep 1000'), "-", *aborting, env=settings(vendor))
    assert result.returncode == status
    assert last_line(result.stderr).endswith(f"1 on localhost called MPI_Abort with code {code}")


def test_a_rank_that_raises_does_not_wait_in_mpi_finalize(vendor):
    source = """
        import horovod.common.exports
        start()
        1 / 0 if rank else time.sleep(1000)
    """
    result = run("-np", "2", *program(source), env=settings(vendor))
    assert result.returncode == 1
    assert last_line(result.stderr).startswith("horovodrun: rank 1 on localhost")
    assert b"    ZeroDivisionError" in result.stderr  # In its last error output.


def test_a_wait_in_mpi_init_is_reported_and_a_death_ends_it(vendor, tmp_path):
    source = "print(os.getpid()); time.sleep(1000) if rank else start()"
    variables = settings(vendor, HOROVOD_STALL_CHECK_TIME_SECONDS="1", TMPDIR=str(tmp_path))
    with started("-np", "2", *program(source), env=variables) as launcher:
        pids = [int(text) for _, text in hear(launcher, 2)]
        warning = launcher.stderr.readline().decode()
        assert "MPI_Init on rank 0 has waited 1 s for rank 1" in warning
        assert "HOROVOD_MPI_WORLD=0" in warning
        os.kill(pids[1], 9)
        _, errors = launcher.communicate(timeout=60)
    assert launcher.returncode == 137
    assert "rank 1 on localhost was killed by signal 9" in last_line(errors)
    assert survivors(pids) == list(tmp_path.iterdir()) == []


def test_the_limit_on_stalls_ends_a_wait_in_mpi_init():
    variables = settings("MPICH", HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="1")
    result = run("-np", "2", *program("time.sleep(1000) if rank else start()"), env=variables)
    assert result.returncode == 1
    assert "MPI_Init on rank 0 has waited 1 s for rank 1" in last_line(result.stderr)


def test_a_rank_that_exits_without_mpi_ends_the_wait_for_it(vendor):
    result = run("-np", "2", *program("if rank: start()"), env=settings(vendor))
    assert result.returncode == 1
    assert "rank 0 on localhost exited without starting MPI" in last_line(result.stderr)
    assert "HOROVOD_MPI_WORLD=0" in last_line(result.stderr)


def test_all_ranks_may_leave_without_mpi_finalize(vendor):
    result = run("-np", "2", *program("show(); world.barrier(); os._exit(0)"), env=settings(vendor))
    assert outputs(result) == [[line] for line in PAIR]


def test_a_wait_for_a_rank_that_left_without_mpi_finalize_is_reported():
    source = "start(); os._exit(0) if rank else time.sleep(1000)"
    variables = settings(HOROVOD_STALL_CHECK_TIME_SECONDS="1")
    with started("-np", "2", *program(source), env=variables) as launcher:
        wanted = b"rank 1 exited 1 s ago without calling MPI_Finalize"
        assert any(wanted in line for line in launcher.stderr)
        launcher.terminate()
        launcher.communicate(timeout=60)


def test_shared_memory_is_removed_after_a_rank_was_killed():
    source = """
        start()
        print(*{line.split()[-1] for line in open("/proc/self/maps") if "/dev/shm/vader" in line})
        world.barrier()
        os.kill(os.getpid(), signal.SIGKILL) if rank else time.sleep(1000)
    """
    result = run("-np", "2", *program(source), env=settings())
    segments = lines_of(result.stdout, 0)[0].decode().split()
    assert segments
    assert [path for path in segments if Path(path).exists()] == []


def test_a_pmix_library_that_does_not_load_is_named_and_troubles_only_users_of_mpi():
    variables = settings(HOROVOD_PMIX_LIB="/no/such/libpmix.so")
    assert run("-np", "2", "true", env=variables).returncode == 0
    result = run("-np", "2", *program(), env=variables)
    assert result.returncode != 0
    assert b"cannot serve MPI for rank" in result.stderr
    assert b"/no/such/libpmix.so: cannot open" in result.stderr


def test_a_bad_value_of_the_switch_is_refused():
    result = run("-np", "2", "true", env=clean_environment(HOROVOD_MPI_WORLD="maybe"))
    assert result.returncode == 2
    assert b"HOROVOD_MPI_WORLD" in result.stderr


def test_a_caller_without_the_secret_gets_nothing_and_takes_no_place():
    source = "print(os.environ['PMI_PORT']); rank or input(); show()"
    options = {"env": settings("MPICH"), "stdin": subprocess.PIPE}
    with started("-np", "2", *program(source), **options) as launcher:
        host, port = hear(launcher, 2)[0][1].split(":")
        with socket.create_connection((host, int(port))) as caller:
            caller.sendall(b"cmd=initack pmiid=0\ncmd=barrier_in\n")
            output, _ = launcher.communicate(b"\n", timeout=60)
            assert caller.recv(100) == b""
    assert [lines_of(output, rank) for rank in range(2)] == [[line] for line in PAIR]
