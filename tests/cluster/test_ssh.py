"""Logging in: the user's configuration, keys and known hosts, and what is said when it fails."""

import re
import sys

import pytest
from lab import HOME, USER, Cluster
from lab.ssh import remove_ssh_program, start_sshd
from launcher_harness import HOROVODRUN
from rank_report import answers, one_job, program


@pytest.fixture
def hosts():
    with Cluster(2) as cluster:
        yield cluster.hosts


@pytest.fixture(params=["ssh", "libssh2"])
def client(request, hosts):
    if request.param == "libssh2":
        remove_ssh_program(hosts[0])
    return request.param


def launch(host, *options, to="h2", **how):
    return host.run("horovodrun", "--verbose", "-np", 1, "-H", to, *options, "hostname", **how)


def way_in(result):
    assert result.returncode == 0, result.stderr
    assert "[0]<stdout>:h2\n" in result.stdout
    return "ssh" if "running ssh " in result.stdout else "libssh2"


def refusal(result):
    assert result.returncode == 1
    assert "<stdout>" not in result.stdout
    return result.stderr.splitlines()[-1]


def new_key(host, path, kind="ed25519", passphrase=""):
    host.check("ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "", "-f", path)
    return host.path(f"{path}.pub").read_text()


def replace_user_key(host, *key):
    host.check("rm", ".ssh/id_ed25519", ".ssh/id_ed25519.pub")
    host.write(".ssh/authorized_keys", new_key(host, *key))


def host_key(host):
    return host.path("/etc/ssh/lab_host_key.pub").read_text()


def set_login_shell(host, script):
    host.write("/tmp/shell", script, 0o755)
    host.administer(f"sed -i '/^{USER}:/s|/bin/bash|/tmp/shell|' /etc/passwd")


def test_aliases_have_their_own_port_user_and_key():
    with Cluster(2, sshd=False) as cluster:
        h1, h2 = cluster.hosts
        h2.administer(f"grep ^{USER}: /etc/passwd | sed s/{USER}/other/ >>/etc/passwd")
        config = ""
        for host, alias, port, user in (h1, "a", 2201, USER), (h2, "b", 2202, "other"):
            host.write(f"{alias}.allowed", new_key(h1, f"key of {alias}"))
            options = [f"AuthorizedKeysFile={alias}.allowed", f"AllowUsers={user}"]
            start_sshd(host, port, options)
            config += f"Host {alias}\nHostName {host.name}\nPort {port}\nUser {user}\n"
            config += f'IdentityFile "~/key of {alias}"\n'
        h1.write(".ssh/config", config)
        output = h1.check("horovodrun", "--verbose", "-np", 2, "-H", "a:1,b:1", *program())
    assert answers(output) == one_job("h1", "h2")


def test_port_key_and_user_come_from_the_command_line(hosts, client):
    h1, h2 = hosts
    h2.administer(f"grep ^{USER}: /etc/passwd | sed s/{USER}/other/ >>/etc/passwd")
    start_sshd(h2, 2202, ["AllowUsers=other"])
    replace_user_key(h1, "my key", "ecdsa")
    assert way_in(launch(h1, "-p", 2202, "-i", "my key", to="other@h2")) == client


def test_a_key_that_only_ssh_can_use_costs_no_failed_login(hosts):
    h1, h2 = hosts
    h1.write(".ssh/authorized_keys", "cert-authority " + new_key(h1, "authority"))
    h1.check("ssh-keygen", "-s", "authority", "-I", "me", "-n", USER, ".ssh/id_ed25519.pub")
    assert way_in(launch(h1)) == "ssh"
    assert "[preauth]" not in h2.path("/run/lab/sshd-22.log").read_text()


def test_variables_that_the_configuration_sends_reach_the_login(hosts):
    h1, h2 = hosts
    start_sshd(h2, 2202, ["AcceptEnv=SITE_*"])
    h1.write(".ssh/config", "Port 2202\nSetEnv SITE_SET=1\nSendEnv SITE_SENT")
    agent = f'echo "$SITE_SET $SITE_SENT" >seen; exec {HOROVODRUN}'
    way_in(launch(h1, "--agent-command", agent, variables={"SITE_SENT": "2"}))
    assert h2.path("seen").read_text() == "1 2\n"


def test_a_key_with_a_passphrase_works_through_ssh_agent_and_is_never_asked_for(hosts, client):
    h1 = hosts[0]
    replace_user_key(h1, ".ssh/id_ed25519")
    agent = {"SSH_AUTH_SOCK": "/tmp/agent"}
    h1.check("sh", "-c", "ssh-agent -a /tmp/agent >/dev/null && ssh-add", variables=agent)
    h1.check("ssh-keygen", "-p", "-N", "open sesame", "-f", ".ssh/id_ed25519")
    assert way_in(launch(h1, variables=agent)) == client
    words = {"ssh": "Permission denied.*ssh-add", "libssh2": "no key that.*Install OpenSSH"}
    assert re.search(f"on h2: .*{words[client]}", refusal(launch(h1)))


def test_a_host_behind_a_jump_host_is_reached(hosts):
    h1, h2 = hosts
    start_sshd(h2, 2202, ["ListenAddress=127.0.0.1"])
    h1.write(".ssh/config", "Host inner\nHostName 127.0.0.1\nPort 2202\nProxyJump h2\n")
    assert way_in(launch(h1, to="inner")) == "ssh"


def test_logins_that_a_busy_jump_host_turns_away_are_repeated(hosts):
    h1, h2 = hosts
    start_sshd(h2, 2202, ["MaxStartups=2"])
    config = "Host n*\nHostName h2\nProxyJump h2:2202\n"
    h1.write(".ssh/config", config)
    assert h1.check("horovodrun", "-np", 4, "-H", "n[1-4]", "hostname").count(":h2\n") == 4


def test_without_the_ssh_program_a_server_that_needs_it_is_explained(hosts):
    start_sshd(hosts[1], 2202, ["KexAlgorithms=sntrup761x25519-sha512@openssh.com"])
    assert way_in(launch(hosts[0], "-p", 2202)) == "ssh"
    remove_ssh_program(hosts[0])
    assert re.search("cannot agree.*Install OpenSSH", refusal(launch(hosts[0], "-p", 2202)))


def test_a_hashed_entry_is_found_among_bad_lines_and_picks_the_type_of_key(hosts):
    h1, h2 = hosts
    h2.administer("ssh-keygen -q -t ecdsa -N '' -f /etc/ssh/second_key")
    start_sshd(h2, 2202, ["HostKey=/etc/ssh/second_key"])
    h1.write(".ssh/known_hosts", "[h2]:2202 " + h2.path("/etc/ssh/second_key.pub").read_text())
    h1.check("ssh-keygen", "-H")
    h1.write(".ssh/known_hosts", "nonsense\n" + h1.path(".ssh/known_hosts").read_text())
    remove_ssh_program(h1)
    assert way_in(launch(h1, "-p", 2202)) == "libssh2"


def test_an_unknown_host_is_accepted_and_remembered(hosts, client):
    h1 = hosts[0]
    h1.write(".ssh/known_hosts", "")
    way_in(launch(h1))
    assert host_key(hosts[1]).strip() in h1.check("ssh-keygen", "-F", "h2")


def test_an_unknown_host_is_refused_if_checking_is_strict(hosts):
    hosts[0].write(".ssh/known_hosts", "")
    hosts[0].write(".ssh/config", "StrictHostKeyChecking yes")
    assert "strict checking" in refusal(launch(hosts[0]))


def test_a_changed_or_revoked_host_key_is_refused(hosts, client):
    h1, h2 = hosts
    for entries, words in [
        (f"h2 {new_key(h1, 'old')}", "known_hosts:1.*ssh-keygen -R h2"),
        (f"h2 {host_key(h2)}@revoked * {host_key(h2)}", "revoked"),
    ]:
        h1.write(".ssh/known_hosts", entries)
        assert re.search(f"on h2: .*{words}", refusal(launch(h1)))
    assert "Accepted" not in h2.path("/run/lab/sshd-22.log").read_text()


def test_a_host_that_is_not_there_is_named_with_a_remedy(hosts, client):
    h1 = hosts[0]
    assert re.search("on h9: .* resolve .*h9.*spelling", refusal(launch(h1, to="h9")))
    assert re.search("on h2: .*23.*refused.*sshd", refusal(launch(h1, "-p", 23)))


def test_an_address_that_drops_packets_leaves_time_for_the_next(hosts, client):
    h1 = hosts[0]
    h1.administer("""
        ip neighbour add 10.77.0.3 lladdr 02:00:00:00:00:03 dev eth0
        sed -i '1i 10.77.0.3 h2' /etc/hosts
        echo multi on >/etc/host.conf
    """)
    assert way_in(launch(h1, "--start-timeout", 8)) == client


def test_a_login_that_hangs_is_given_up_with_what_it_said(hosts):
    hosts[1].write(".bashrc", "echo waiting for the file server >&2; cat >/dev/null")
    last = refusal(launch(hosts[0], "--start-timeout", 3))
    assert re.search("on h2: no agent answered within 3 s.*file server.*--start-timeout", last)


def test_login_scripts_may_print_and_leave_processes_behind(hosts, client):
    hosts[1].write(".bashrc", "seq 100000; printf 'no newline'; echo hello >&2; sleep 300 &")
    assert way_in(launch(hosts[0])) == client


def test_the_login_shell_need_only_run_one_plain_command(hosts):
    set_login_shell(
        hosts[1],
        f"#!{sys.executable} -S\nimport os, shlex, sys\n"
        "_, *words = shlex.split(sys.argv[2])\nos.execv(words[0], words)\n",
    )
    assert way_in(launch(hosts[0], "--agent-command", f"A=1; true && {HOROVODRUN}")) == "ssh"


def test_an_install_may_have_an_odd_path_or_lie_elsewhere(hosts):
    h1, h2 = hosts
    odd = "/tmp/it's a $HOME!/horovodrun"
    command = [odd, "--verbose", "-np", 1, "-H", "h2"]
    h1.check("install", "-D", HOROVODRUN, odd)
    missing = refusal(h1.run(*command, "hostname"))
    assert re.search(r"on h2: the agent was not found.*a \$HOME!.*--agent-command", missing)
    way_in(h1.run(*command, "--agent-command", HOROVODRUN, "hostname"))
    h2.check("install", "-D", HOROVODRUN, odd)
    way_in(h1.run(*command, "hostname"))
    way_in(h1.run(*command, "--rsh", "ssh -x", "hostname"))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo hvd-agent-hello 0.0.1/1; cat", "its agent is version 0.0.1/1, but this .* is 0.28"),
        ("echo unrecognized arguments >&2; exit 2", "status 2, and said: .unrecognized arguments"),
        ("kill -KILL $$", "killed by (a signal|signal 9)"),
    ],
)
def test_something_else_in_the_place_of_the_agent_is_explained(hosts, client, script, words):
    hosts[1].write("/tmp/impostor", f"#!/bin/sh\n{script}\n", 0o755)
    last = refusal(launch(hosts[0], "--agent-command", "exec /tmp/impostor"))
    assert re.search(f"on h2: .*{words}.*--agent-command", last)


def test_the_working_directory_is_the_same_everywhere_or_the_job_fails(hosts):
    h1, h2 = hosts
    directory = f"{HOME}/runs/my run"
    h1.check("mkdir", "-p", directory)
    command = ["horovodrun", "-np", 2, "-H", "h1,h2", "pwd"]
    assert h1.check(*command, cwd=directory).count(f"<stdout>:{directory}\n") == 2
    h2.administer(f"mount -t tmpfs tmpfs {HOME}/runs")
    result = h1.run(*command, cwd=directory)
    assert result.returncode == 1
    assert "[1]" not in result.stdout
    assert re.search(f"on h2 .*'{directory}': No such file", result.stderr.splitlines()[-1])


def test_a_remote_shell_that_detaches_does_not_end_the_job(two_hosts):
    late = ("sh", "-c", "sleep 3; hostname")
    output = two_hosts[0].check("horovodrun", "-np", 1, "-H", "h2", "--rsh", "ssh -f", *late)
    assert output == "[0]<stdout>:h2\n"
