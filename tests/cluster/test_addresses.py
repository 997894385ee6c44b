"""The hosts find the addresses at which they reach each other, however they are wired."""

import re

import pytest
from lab import Cluster
from rank_report import answers, one_job, program

UNEVEN = ("-np", "3", "-H", "h1:2,h2:1")


def launch(cluster, *options, hosts=UNEVEN):
    """Run a job that must work, and return the interface and address that each host chose."""
    output = cluster.hosts[0].check("horovodrun", "--verbose", *hosts, *options, *program())
    assert answers(output) == one_job("h1", "h1", "h2")
    return sorted(re.findall(r"reach \S+ through (\S+) \((\S+)\)", output))


def refusal(cluster, *options):
    result = cluster.hosts[0].run("horovodrun", *UNEVEN, *options, *program())
    assert result.returncode == 1
    return result.stderr


def firewall(host, rule):
    host.administer(f"""
        nft add table inet lab
        nft add chain inet lab input '{{ type filter hook input priority 0; }}'
        nft add rule inet lab input {rule}
    """)


@pytest.mark.parametrize("hosts", ["h1:2,h2:1", "[fd00::1]:2,[fd00::2]:1"])
def test_hosts_with_only_ipv6(hosts):
    with Cluster(2, ipv6=True) as cluster:
        chosen = launch(cluster, hosts=("-np", "3", "-H", hosts))
    assert chosen == [("eth0", "fd00::1"), ("eth0", "fd00::2")]


@pytest.mark.parametrize("options", [(), ("--network-interfaces", "eth0,ens5")])
def test_interface_names_may_differ(options):
    with Cluster(2, wired=False) as cluster:
        cluster.connect(["eth0", "ens5"])
        assert launch(cluster, *options) == [("ens5", "10.77.0.2"), ("eth0", "10.77.0.1")]


def test_a_docker0_with_the_same_address_everywhere_is_passed_over():
    with Cluster(2, wired=False) as cluster:
        for host in cluster.hosts:
            host.administer("""
                ip link add docker0 up type veth peer name container
                ip link set container up
                ip address add 172.17.0.1/16 dev docker0
            """)
        cluster.connect(["eth0", "eth0"])
        assert launch(cluster) == [("eth0", "10.77.0.1"), ("eth0", "10.77.0.2")]


def test_a_host_name_that_resolves_to_loopback_is_given_to_nobody():
    with Cluster(2) as cluster:
        for host in cluster.hosts:
            host.administer(f"sed -i 's/.* {host.name}$/127.0.1.1 {host.name}/' /etc/hosts")
        assert launch(cluster) == [("eth0", "10.77.0.1"), ("eth0", "10.77.0.2")]


@pytest.mark.parametrize(("slow", "fast"), [("eth0", "ib0"), ("ib0", "eth0")])
def test_the_faster_link_is_chosen_unless_another_is_named(slow, fast):
    with Cluster(2) as cluster:
        cluster.connect(["ib0", "ib0"])
        for host in cluster.hosts:
            host.administer(f"tc qdisc add dev {slow} root tbf rate 40mbit burst 32k latency 1s")
        assert [name for name, _ in launch(cluster)] == [fast, fast]
        assert [name for name, _ in launch(cluster, "--network-interface", slow)] == [slow, slow]


def test_a_link_that_swallows_packets_is_passed_over():
    with Cluster(2, wired=False) as cluster:
        cluster.connect(["eth0", "eth0"])
        cluster.connect(["ib0", "ib0"])
        firewall(cluster.hosts[1], "iifname eth0 tcp dport != 22 drop")
        assert [name for name, _ in launch(cluster)] == ["ib0", "ib0"]


def test_a_named_interface_that_a_host_lacks_is_explained():
    with Cluster(2, wired=False) as cluster:
        cluster.connect(["eth0", "ens5"])
        errors = refusal(cluster, "--network-interface", "eth0")
    assert "h2 has no interface eth0" in errors
    assert "it has ens5 (10.77.0.2)" in errors


def test_a_firewall_between_the_hosts_is_explained():
    with Cluster(2) as cluster:
        firewall(cluster.hosts[1], "tcp dport != 22 tcp flags == syn reject with tcp reset")
        errors = refusal(cluster)
    assert "h2 has no address that the other hosts reach: eth0 (10.77.0.2), port " in errors
    assert ", from h1: " in errors
    assert "Connection refused" in errors


def test_five_hosts_with_uneven_slots():
    with Cluster(5) as cluster:
        hosts = "h1:1,h2:3,h3:2,h4:1,h5:2"
        output = cluster.hosts[0].check("horovodrun", "-np", 9, "-H", hosts, *program())
    assert answers(output) == one_job(*["h1", "h2", "h2", "h2", "h3", "h3", "h4", "h5", "h5"])
