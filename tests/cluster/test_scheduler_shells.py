"""Jobs of PBS and LSF, with stand-ins for their remote shells."""

import os
import re

import pytest
from exec_service import PBS_TMRSH, exec_service
from lab import HOME, Cluster
from lab.host import wait_until
from launcher_harness import hear, shell
from rank_report import answers, one_job, program

# Each checks the arguments that its manual asks for, and starts the command without SSH.
STAND_INS = {
    "pbs_tmrsh": f'exec {PBS_TMRSH} "$@"',
    "pbsdsh": f'[ "$1 $3" = "-h --" ] && host=$2 && shift 3 && exec {PBS_TMRSH} $host "$@"',
    "blaunch": 'host=$1; shift; exec ssh $host "unset SSH_CONNECTION; $*"',
}
BY_SSH = program("init(); answer('SSH_CONNECTION' in os.environ)")


@pytest.fixture(scope="module")
def hosts():
    with Cluster(2) as cluster, exec_service(cluster.hosts):
        yield cluster.hosts


def as_job(host, name, script):
    """Return the variables of a job with two slots on each host, and this program on its PATH."""
    folder = host.check("mktemp", "--directory").strip()
    host.write(f"{folder}/{name}", f"#!/bin/sh\n{script}\n", 0o755)
    host.write("nodes", "h1\nh1\nh2\nh2\n")
    pbs = {"PBS_JOBID": "41.server", "PBS_NODEFILE": f"{HOME}/nodes"}
    lsf = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": "h1 2 h2 2"}
    return {"PATH": f"{folder}:{host.command()['env']['PATH']}", **(pbs if "pbs" in name else lsf)}


def assert_one_job(result, by_ssh):
    found = answers(result.stdout)
    assert [it._replace(note=None) for it in found] == one_job("h1", "h1", "h2", "h2"), (
        result.stderr
    )
    assert [it.note for it in found] == [False, False, by_ssh, by_ssh]


@pytest.mark.parametrize("name", STAND_INS)
def test_the_schedulers_remote_shell_is_preferred(hosts, name):
    result = hosts[0].run("horovodrun", *BY_SSH, variables=as_job(hosts[0], name, STAND_INS[name]))
    assert_one_job(result, by_ssh=False)
    assert result.stderr == ""


@pytest.mark.parametrize(
    ("name", "script", "cause"),
    [
        ("pbs_tmrsh", "echo tm_init failed >&2; exit 255", "status 255.*tm_init failed"),
        ("pbsdsh", "exit 0", "status 0"),
        ("blaunch", "exec sleep 300", "no agent answered within 4 s"),
    ],
)
def test_if_it_fails_or_hangs_the_job_goes_on_with_ssh(hosts, name, script, cause):
    variables = as_job(hosts[0], name, script)
    result = hosts[0].run("horovodrun", "--start-timeout", 8, *BY_SSH, variables=variables)
    assert_one_job(result, by_ssh=True)
    assert re.search(f"h2: '{name}.*{cause}.*Going on with SSH", result.stderr)
    assert not list(hosts[0].path(HOME).glob(".horovod-call-*"))


def test_asking_for_ssh_keeps_its_options(hosts):
    variables = as_job(hosts[0], "pbs_tmrsh", STAND_INS["pbs_tmrsh"])
    result = hosts[0].run("horovodrun", "--rsh", "ssh", "-p", 23, "true", variables=variables)
    assert re.search("on h2: .*port 23.*refused", result.stderr)


def test_if_ssh_fails_too_both_causes_are_named(hosts):
    variables = as_job(hosts[0], "blaunch", "echo not allocated >&2; exit 1")
    result = hosts[0].run("horovodrun", "-p", 23, "true", variables=variables)
    assert result.returncode == 1
    assert re.search("not allocated.*\n.*on h2: .*refused", result.stderr, re.DOTALL)


def test_every_process_stays_in_the_session_by_which_pbs_knows_its_job(hosts):
    variables = as_job(hosts[0], "pbs_tmrsh", STAND_INS["pbs_tmrsh"])
    command = ["setsid", "horovodrun", *shell("echo ready; exec sleep 300")]
    with hosts[0].started(*command, variables=variables) as launcher:
        hear(launcher, 4)
        for host, first in zip(hosts, ["horovodrun", "hvd-keeper"]):
            wait_until(
                lambda on=host: [it.name for it in on.processes()].count("sleep") == 2, "exec"
            )
            names = (first, "hvd-agent", "sleep")
            sessions = [os.getsid(it.pid) for it in host.processes() if it.name in names]
            assert sessions == sessions[:1] * 4
