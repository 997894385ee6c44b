"""OpenSSH 10, whose server locks out a client after a few failed logins."""

# ruff: noqa: F401 Imported tests run here with this module's fixtures.
import pytest
from lab import USER, Cluster
from lab.software import cached, conda_environment
from lab.ssh import start_sshd
from rank_report import answers, one_job, program
from test_ssh import (
    client,
    launch,
    new_key,
    test_a_changed_or_revoked_host_key_is_refused,
    test_a_host_behind_a_jump_host_is_reached,
    test_a_host_that_is_not_there_is_named_with_a_remedy,
    test_a_key_with_a_passphrase_works_through_ssh_agent_and_is_never_asked_for,
    test_an_unknown_host_is_accepted_and_remembered,
    test_an_unknown_host_is_refused_if_checking_is_strict,
    test_logins_that_a_busy_jump_host_turns_away_are_repeated,
    test_port_key_and_user_come_from_the_command_line,
    test_variables_that_the_configuration_sends_reach_the_login,
    way_in,
)

PROGRAMS = {"server": ["sbin/sshd"], "server and client": ["sbin/sshd", "bin/ssh"]}

# This build of sshd confines itself to that folder.
ADD_VAR_EMPTY = "mkdir -p /run/var/empty; mount -t overlay -o lowerdir=/run/var:/var overlay /var"


@pytest.fixture(params=PROGRAMS)
def hosts(request):
    prefix = conda_environment("openssh-10", "openssh=10")

    def write_wrappers(folder):
        for part in "bin", "sbin":
            (folder / part).mkdir(parents=True)
        for file in (folder / path for path in PROGRAMS[request.param]):
            file.write_text(f'#!/bin/sh\nexec {prefix}/bin/{file.name} "$@"\n')
            file.chmod(0o755)

    name = f"openssh-10-{len(PROGRAMS[request.param])}-programs"
    with Cluster(2, sshd=False, software=[cached(name, str(prefix), write_wrappers)]) as cluster:
        for host in cluster.hosts:
            host.administer(ADD_VAR_EMPTY)
            start_sshd(host)
        yield cluster.hosts


def test_the_ranks_form_one_job(hosts, client):  # noqa: F811
    output = hosts[0].check("horovodrun", "-np", 3, "-H", "h1,h2:2", *program())
    assert answers(output) == one_job("h1", "h2", "h2")


def test_many_launches_with_a_certificate_lock_nobody_out_though_failed_logins_would(hosts):
    h1, h2 = hosts
    h1.write(".ssh/authorized_keys", "cert-authority " + new_key(h1, "authority"))
    h1.check("ssh-keygen", "-s", "authority", "-I", "me", "-n", USER, ".ssh/id_ed25519.pub")
    for _ in range(25):
        way_in(launch(h1))
    log = h2.path("/run/lab/sshd-22.log")
    assert "penalt" not in log.read_text()
    for _ in range(6):
        h1.run("ssh", "nobody@h2", "true")
    assert h1.run("ssh", "h2", "true").returncode == 255
    assert "penalt" in log.read_text()
