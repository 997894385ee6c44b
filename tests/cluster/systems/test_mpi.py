"""The tests of MPI that CI runs on Debian 12's libraries, on Open MPI 5 and MPICH 5."""

# ruff: noqa: F401 Imported tests run here with this module's fixtures.
import pytest
from lab import HOME
from lab.software import conda_environment
from rank_report import answers, one_job, program
from test_hand_over import (
    test_a_function_runs_across_hosts_under_mpirun,
    test_a_remote_shell_and_a_binding_reach_mpirun,
    test_mpirun_forms_one_job_despite_stale_variables,
    test_mpirun_keeps_the_output_and_gives_the_exit_status,
    test_the_ssh_port_reaches_mpirun,
)
from test_mpi_world import THREE, USES_MPI
from test_other_launchers import RANK_1_FAILS, REJOIN

VENDORS = {"openmpi": "Open MPI", "mpich": "MPICH"}
HOSTS = {"openmpi": "--bind-to none -H h1:2,h2:1 -n 3", "mpich": "-hosts h1:2,h2:1 -n 3"}


@pytest.fixture(params=VENDORS)
def name(request):
    return request.param


@pytest.fixture
def with_mpirun(name, two_strangers):
    """The variables that a site's module would set."""
    prefix = conda_environment(f"{name}-5", f"{name}=5")
    # Debian's ssh rejects conda's OpenSSL, and mpirun would pass it on.
    for host in two_strangers:
        host.check("mkdir", "-p", "bin")
        host.write("bin/ssh", '#!/bin/sh\nunset LD_LIBRARY_PATH\nexec /usr/bin/ssh "$@"\n', 0o755)
    path = f"{HOME}/bin:{two_strangers[0].command()['env']['PATH']}"
    return {
        "PATH": f"{prefix}/bin:{path}",
        "LD_LIBRARY_PATH": f"{prefix}/lib",
        "MPI4PY_MPIABI": name,
    }


def mpirun(name, *words):
    exported = ["-x", "LD_LIBRARY_PATH"] if name == "openmpi" else []
    return ["mpirun", *exported, *HOSTS[name].split(), *words]


def test_the_ranks_of_mpirun_are_one_job(two_strangers, name, with_mpirun):
    output = two_strangers[0].check(*mpirun(name, *program(REJOIN)), variables=with_mpirun)
    assert answers(output) == sorted(one_job("h1", "h1", "h2") * 3)


def test_mpirun_ends_the_job_when_a_rank_fails(two_strangers, name, with_mpirun):
    command = mpirun(name, *program(RANK_1_FAILS), 1000)
    assert two_strangers[0].run(*command, variables=with_mpirun).returncode == 7


@pytest.mark.parametrize("options", [[], ["--mpi"]], ids=["own", "handed over"])
def test_mpi4py_sees_a_world_that_spans_hosts(two_strangers, name, with_mpirun, options):
    output = two_strangers[0].check(*THREE, *options, *program(USES_MPI), variables=with_mpirun)
    assert answers(output) == one_job("h1", "h1", "h2", note=[VENDORS[name], [0, 1, 2]])


@pytest.mark.parametrize("name", ["openmpi"])
def test_output_that_goes_to_files_is_shown_too(two_strangers, with_mpirun):
    line = "horovodrun --mpi -np 1 --output-filename shown echo both"
    assert "0]<stdout>: both" in two_strangers[0].check(*line.split(), variables=with_mpirun)


@pytest.mark.parametrize("name", ["openmpi"])
def test_horovodrun_logs_in_despite_condas_libraries(two_strangers, with_mpirun):
    variables = {"LD_LIBRARY_PATH": with_mpirun["LD_LIBRARY_PATH"]}
    assert two_strangers[0].run("ssh", "-V", variables=variables).returncode != 0
    output = two_strangers[0].check(*THREE, *program(), variables=variables)
    assert answers(output) == one_job("h1", "h1", "h2")


@pytest.mark.parametrize(
    "options",
    ["--bind-to core", "--bind-to numa", "--log-with-timestamp", "--network-interfaces eth0"],
)
def test_mpirun_takes_what_an_option_becomes(two_strangers, with_mpirun, options):
    lsf = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "h1 1 h2 1"}
    line = f"horovodrun --mpi -np 2 -H h1,h2 {options}"
    output = two_strangers[0].check(*line.split(), *program(), variables={**with_mpirun, **lsf})
    assert answers(output) == one_job("h1", "h2")
