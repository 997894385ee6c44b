"""Jobs between hosts whose firewalls drop every connection but to SSH and to a range of ports."""

import re
import sys

import pytest
from exec_service import KUBECTL, exec_service
from lab import Cluster
from rank_report import answers, one_job, program

RANGE = "20000-20015"
FOUR = ("horovodrun", "-np", 4, "-H", "h1:2,h2:2")
FIREWALL = f"""nft 'add table inet wall
    add chain inet wall input {{ type filter hook input priority 0; }}
    add rule inet wall input iifname eth0 ct state new tcp dport != {{ 22, {RANGE} }} drop'"""
# Each rank notes the ports on which this user listens on its host, and MASTER_PORT.
LISTS_PORTS = """
    init()
    sum_of_ranks()
    rows = [row.split() for name in ("tcp", "tcp6") for row in open(f"/proc/net/{name}")]
    ports = [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and row[7] == str(os.getuid())]
    answer([*ports, int(os.environ.get("MASTER_PORT", 20000))])
"""


@pytest.fixture(scope="module")
def hosts():
    with Cluster(2) as cluster:
        for host in cluster.hosts:
            host.administer(FIREWALL)
        yield cluster.hosts


def assert_within_range(output, *places):
    found = answers(output)
    assert [answer._replace(note=None) for answer in found] == one_job(*places)
    for answer in found:
        assert len(answer.note) > 1
        assert all(20000 <= port <= 20015 for port in answer.note), answer


@pytest.mark.parametrize(
    "shell", [[], ["--rsh", f"{KUBECTL} exec {{host}} --"]], ids=["ssh", "back"]
)
def test_every_listener_of_a_job_stays_in_the_range(hosts, shell):
    with exec_service(hosts):
        output = hosts[0].check(*FOUR, *shell, "--port-range", RANGE, *program(LISTS_PORTS))
    assert_within_range(output, "h1", "h1", "h2", "h2")


def test_the_variable_serves_a_job_without_the_launcher(hosts):
    def task(rank):
        step = {"SLURM_JOB_ID": "9", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
        return {**step, "SLURM_PROCID": str(rank), "HOROVOD_PORT_RANGE": RANGE}

    with hosts[1].started(*program(LISTS_PORTS), variables=task(1)) as second:
        output = hosts[0].check(*program(LISTS_PORTS), variables=task(0))
        output += second.communicate()[0].decode()
    assert_within_range(output, "h1", "h2")


def test_the_variable_serves_horovod_run_and_the_check_of_hosts(hosts):
    variables = {"HOROVOD_PORT_RANGE": RANGE}
    driver = (
        "import horovod, socket; print(horovod.run(socket.gethostname, num_proc=1, hosts='h2'))"
    )
    assert "['h2']" in hosts[0].check(sys.executable, "-c", driver, variables=variables)
    table = hosts[0].check("horovodrun", "--check-hosts", "-H", "h1,h2", variables=variables)
    assert table.count("Gbit/s") == 2


def test_a_blocked_port_of_the_launcher_is_named(hosts):
    result = hosts[0].run(*FOUR, "--start-timeout", 2, "--port-range", "21000-21009", "true")
    assert result.returncode == 1
    assert re.search(r"on h2: .*10\.77\.0\.1(:|, port )2100\d.*--port-range", result.stderr)


def test_a_blocked_port_of_a_rank_is_named(hosts):
    body = "if os.environ['HOROVOD_RANK'] == '2': os.environ['HOROVOD_PORT_RANGE'] = '21000-21009'"
    options = "--port-range", RANGE, "--gloo-timeout-seconds", 2
    result = hosts[0].run(*FOUR, *options, *program(body + "\ninit()"))
    assert result.returncode == 1
    assert re.search(r"h2 has no address.*10\.77\.0\.2\), port 2100\d, from h1", result.stderr)


def test_a_range_that_is_too_small_or_malformed_is_explained(hosts):
    result = hosts[0].run(*FOUR, "--port-range", "20000-20001", *program())
    assert result.returncode == 1
    assert re.search(r"any port of 20000-20001 on h\d: .* more ports", result.stderr)

    result = hosts[0].run(*FOUR, "true", variables={"HOROVOD_PORT_RANGE": "20000"})
    assert result.returncode == 2
    assert "HOROVOD_PORT_RANGE must be LOW-HIGH" in result.stderr
