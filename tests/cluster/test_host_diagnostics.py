"""--check-hosts and --dry-run."""

import re

from lab import HOME, Cluster
from lab.ssh import start_sshd
from launcher_harness import HOROVODRUN
from rank_report import program


def rows_of(output):
    header, *rows = (re.split(r"  +", line) for line in output.split("\n\n")[0].splitlines())
    return {row[0]: dict(zip(header, row)) for row in rows}


def test_healthy_hosts_show_the_address_that_a_job_uses_and_a_measured_link():
    with Cluster(2) as cluster:
        h1 = cluster.hosts[0]
        cluster.connect(["ib0", "ib1"])
        for host in cluster.hosts:
            host.administer("tc qdisc add dev eth0 root tbf rate 50mbit burst 32k latency 50ms")
        rows = rows_of(h1.check("horovodrun", "--check-hosts", "-H", "h1:4,h2:4", "sh"))
        job = h1.check("horovodrun", "--verbose", "-np", 2, "-H", "h1,h2", *program())
        version = h1.check("horovodrun", "--version").strip()
    assert "h2 through ib1 (10.77.1.2)" in job
    assert [list(row.values())[:7] for row in rows.values()] == [
        ["h1", "local", version, "ok", "/usr/bin/sh", "10.77.1.1 (ib0)", "h2"],
        ["h2", "ssh", version, "ok", "/usr/bin/sh", "10.77.1.2 (ib1)", "h1"],
    ]
    for row in rows.values():
        assert int(row["LATENCY"].removesuffix(" us")) > 0
        assert float(row["BANDWIDTH"].removesuffix(" Gbit/s")) > 0


def test_each_broken_host_gets_its_own_remedy_and_stops_no_other():
    with Cluster(6, sshd=False) as cluster:
        h1, _, h3, h4, h5, h6 = cluster.hosts
        for host in h3, h4, h5, h6:
            start_sshd(host)
        for host in h1, h3, h5, h6:
            host.check("mkdir", "/tmp/run")
        for host in h1, h4:
            host.write("/tmp/train", "#!/bin/sh\ntouch ~/ran\n", 0o755)
        h3.administer(f"mount --bind /dev/null {HOROVODRUN}")
        h6.administer(
            "nft 'add table inet t; add chain inet t out { type filter hook output priority 0; };"
            "add rule inet t out tcp flags == syn reject with tcp reset'"
        )
        result = h1.run("horovodrun", "--check-hosts", "-H", "h[1-6]", "/tmp/train", cwd="/tmp/run")
        assert not h1.path("ran").exists()
    failed = {
        host: [column for column, cell in row.items() if cell == "FAILED"]
        for host, row in rows_of(result.stdout).items()
    }
    assert failed == {
        "h1": [],
        "h2": ["LOGIN"],
        "h3": ["AGENT"],
        "h4": ["DIRECTORY"],
        "h5": ["COMMAND"],
        "h6": ["ADDRESS"],
    }
    assert result.returncode == 1
    for line in [
        "h2: .*refused.*sshd",
        "h3: .*--agent-command",
        "h4: .*'/tmp/run'.*every host",
        "h5: .*'/tmp/train'.*Install",
        "h6: .*10.77.0.1.*firewall",
    ]:
        assert re.search(f"^{line}", result.stdout, re.MULTILINE)


def test_an_interface_that_a_host_lacks_is_reported_once(two_hosts):
    result = two_hosts[0].run(
        "horovodrun", "--check-hosts", "-H", "h1,h2", "--network-interfaces", "ib0"
    )
    assert result.returncode == 1
    assert re.search("^h1, h2: .*has no interface ib0", result.stdout, re.MULTILINE)


def test_a_dry_run_shows_the_plan_and_no_value_and_contacts_nobody():
    with Cluster(2) as cluster:
        h1, h2 = cluster.hosts
        output = h1.check(
            *("horovodrun", "--dry-run", "-np", 3, "-H", "h1:1,me@h2:4", "-p", 22),
            *("TOKEN=private", "touch", "a b"),
            variables={"CUDA_VISIBLE_DEVICES": "0"},
        )
        assert not h1.path("a b").exists()
        assert "10.77.0.1" not in h2.path("/run/lab/sshd-22.log").read_text()
    assert output.startswith(f"Command:   touch 'a b'\nDirectory: {HOME}\nRanks:     3\n")
    assert re.search("^Sets: .* HOROVOD_SECRET .* TOKEN .* WORLD_SIZE$", output, re.MULTILINE)
    assert "Withholds: CUDA_VISIBLE_DEVICES\n" in output
    assert "private" not in output
    assert output.endswith(
        "  h1  rank 0     on this machine\n  h2  ranks 1-2  by SSH to me@h2, port 22\n"
    )
