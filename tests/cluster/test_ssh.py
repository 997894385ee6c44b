"""Logging in: the user's configuration, keys and known hosts, and what is said when it fails."""

import re
import sys

import pytest
from lab import HOME, USER, Cluster
from lab.ssh import start_sshd
from launcher_harness import HOROVODRUN
from rank_report import answers, one_job, program

FALLBACK = "using the ssh program, because "


@pytest.fixture
def hosts():
    with Cluster(2) as cluster:
        yield cluster.hosts


def launch(host, *options, to="h2", **how):
    return host.run("horovodrun", "--verbose", "-np", 1, "-H", to, *options, "hostname", **how)


def way_in(result):
    """Why the ssh program was used, or else "libssh2"."""
    assert result.returncode == 0, result.stderr
    assert "[0]<stdout>:h2\n" in result.stdout
    reason = re.search(f"{FALLBACK}(.*)", result.stdout)
    return reason[1] if reason else "libssh2"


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
    assert FALLBACK not in output


@pytest.mark.parametrize("config", ["", "ForwardAgent yes"], ids=["libssh2", "program"])
def test_port_key_and_user_come_from_the_command_line(hosts, config):
    h1, h2 = hosts
    h2.administer(f"grep ^{USER}: /etc/passwd | sed s/{USER}/other/ >>/etc/passwd")
    start_sshd(h2, 2202, ["AllowUsers=other"])
    replace_user_key(h1, "my key", "ecdsa")
    h1.write(".ssh/config", config)
    way = way_in(launch(h1, "-p", 2202, "-i", "my key", to="other@h2"))
    assert way == ("ForwardAgent is set" if config else "libssh2")


def test_an_rsa_key_works_whichever_libssh2_is_installed(hosts):
    replace_user_key(hosts[0], ".ssh/id_rsa", "rsa")
    assert way_in(launch(hosts[0])) in ("libssh2", "libssh2 before 1.11 cannot use RSA keys")


def test_a_key_with_a_passphrase_works_through_ssh_agent_and_is_never_asked_for(hosts):
    h1 = hosts[0]
    replace_user_key(h1, ".ssh/id_ed25519")
    agent = {"SSH_AUTH_SOCK": "/tmp/agent"}
    h1.check("sh", "-c", "ssh-agent -a /tmp/agent >/dev/null && ssh-add", variables=agent)
    h1.check("ssh-keygen", "-p", "-N", "open sesame", "-f", ".ssh/id_ed25519")
    assert way_in(launch(h1, variables=agent)) == "libssh2"
    assert re.search("on h2: .*Permission denied.*ssh-add", refusal(launch(h1)))


def test_a_jump_host_is_left_to_the_ssh_program(hosts):
    h1, h2 = hosts
    start_sshd(h2, 2202, ["ListenAddress=127.0.0.1"])
    h1.write(".ssh/config", "Host inner\nHostName 127.0.0.1\nPort 2202\nProxyJump h2\n")
    assert way_in(launch(h1, to="inner")) == "ProxyJump is set"


def test_logins_that_a_busy_jump_host_turns_away_are_repeated(hosts):
    h1, h2 = hosts
    start_sshd(h2, 2202, ["MaxStartups=2"])
    config = "Host n*\nHostName h2\nProxyJump h2:2202\nHost *\nKexAlgorithms curve25519-sha256\n"
    h1.write(".ssh/config", config)
    assert h1.check("horovodrun", "-np", 4, "-H", "n[1-4]", "hostname").count(":h2\n") == 4


def test_a_server_whose_algorithms_libssh2_lacks_is_left_to_the_ssh_program(hosts):
    start_sshd(hosts[1], 2202, ["KexAlgorithms=sntrup761x25519-sha512@openssh.com"])
    assert "cannot agree with the host" in way_in(launch(hosts[0], "-p", 2202))


def test_no_ssh_program_is_needed(hosts):
    hosts[0].administer("mount --bind /dev/null /usr/bin/ssh")
    assert way_in(launch(hosts[0])) == "libssh2"


def test_a_hashed_entry_is_found_among_bad_lines_and_picks_the_type_of_key(hosts):
    h1, h2 = hosts
    h2.administer("ssh-keygen -q -t ecdsa -N '' -f /etc/ssh/second_key")
    start_sshd(h2, 2202, ["HostKey=/etc/ssh/second_key"])
    h1.write(".ssh/known_hosts", f"[h2]:2202 {host_key(h2)}")
    h1.check("ssh-keygen", "-H")
    h1.write(".ssh/known_hosts", "nonsense\n" + h1.path(".ssh/known_hosts").read_text())
    h1.write(".ssh/config", "StrictHostKeyChecking yes\nHostKeyAlgorithms ^ecdsa-sha2-nistp256")
    assert way_in(launch(h1, "-p", 2202)) == "libssh2"


@pytest.mark.parametrize("config", ["", "ForwardAgent yes\n"], ids=["libssh2", "program"])
def test_an_unknown_host_is_accepted_and_remembered_unless_checking_is_strict(hosts, config):
    h1 = hosts[0]
    h1.write(".ssh/known_hosts", "")
    h1.write(".ssh/config", config + "StrictHostKeyChecking yes")
    assert re.search("StrictHostKeyChecking|strict checking", refusal(launch(h1)))
    h1.write(".ssh/config", config)
    way_in(launch(h1))
    assert host_key(hosts[1]).strip() in h1.check("ssh-keygen", "-F", "h2")


def test_a_changed_or_revoked_host_key_is_refused_with_no_second_try(hosts):
    h1, h2 = hosts
    for entries, words in [
        (f"h2 {new_key(h1, 'old')}", "differs from the one in .*known_hosts:1.*ssh-keygen -R h2"),
        (f"h2 {host_key(h2)}@revoked * {host_key(h2)}", "is revoked in .*known_hosts:2"),
    ]:
        h1.write(".ssh/known_hosts", entries)
        result = launch(h1)
        assert re.search(f"on h2: its host key {words}", refusal(result))
        assert FALLBACK not in result.stdout
    assert "Accepted" not in h2.path("/run/lab/sshd-22.log").read_text()


def test_known_hosts_that_only_ssh_can_find_still_refuse_a_changed_key(hosts):
    h1 = hosts[0]
    h1.write("project_hosts", f"h2 {new_key(h1, 'old')}")
    h1.write(".ssh/config", "UserKnownHostsFile ~/.ssh/none project_hosts")
    result = launch(h1)
    assert FALLBACK in result.stdout
    assert "ssh-keygen" in refusal(result)


def test_the_ssh_program_refuses_a_changed_key_too(hosts):
    h1 = hosts[0]
    h1.write(".ssh/known_hosts", f"h2 {new_key(h1, 'old')}")
    h1.write(".ssh/config", "ForwardAgent yes")
    assert "ssh-keygen -R h2" in refusal(launch(h1))


def test_a_host_that_is_not_there_is_named_with_a_remedy(two_hosts):
    h1 = two_hosts[0]
    assert re.search("on h9: cannot resolve 'h9'.*spelling", refusal(launch(h1, to="h9")))
    assert re.search("on h2: .*10.77.0.2:23 .*refused.*sshd", refusal(launch(h1, "-p", 23)))


def test_a_login_that_hangs_is_given_up_with_what_it_said(hosts):
    hosts[1].write(".bashrc", "echo waiting for the file server >&2; cat >/dev/null")
    last = refusal(launch(hosts[0], "--start-timeout", 3))
    assert re.search("on h2: no agent answered within 3 s.*file server.*--start-timeout", last)


def test_login_scripts_may_print_and_leave_processes_behind(hosts):
    hosts[1].write(".bashrc", "seq 100000; printf 'no newline'; echo hello >&2; sleep 300 &")
    assert way_in(launch(hosts[0])) == "libssh2"


def test_the_login_shell_need_only_run_one_plain_command(hosts):
    set_login_shell(
        hosts[1],
        f"#!{sys.executable} -S\nimport os, shlex, sys\n"
        "_, *words = shlex.split(sys.argv[2])\nos.execv(words[0], words)\n",
    )
    assert way_in(launch(hosts[0], "--agent-command", f"A=1; true && {HOROVODRUN}")) == "libssh2"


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
    way_in(h1.run(*command, "--rsh", "ssh", "hostname"))


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo hvd-agent-hello 0.0.1/1; cat", "its agent is version 0.0.1/1, but this .* is 0.28"),
        ("echo unrecognized arguments >&2; exit 2", "status 2, and said: .unrecognized arguments"),
        ("kill -KILL $$", "killed by signal 9"),
    ],
)
def test_something_else_in_the_place_of_the_agent_is_explained(two_hosts, script, words):
    two_hosts[1].write("/tmp/impostor", f"#!/bin/sh\n{script}\n", 0o755)
    last = refusal(launch(two_hosts[0], "--agent-command", "exec /tmp/impostor"))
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
