"""What callers without the secret, and other users of the same hosts, can do to a job."""

import contextlib
import json
import os
import re
import stat
import sys
from pathlib import Path

import pytest
from lab import Cluster
from lab.host import UID, wait_until
from rank_report import answers, one_job, program
from stranger import CROWD, GREETING_BYTES

FOUR = ("horovodrun", "-np", "4", "-H", "h1:2,h2:2")
STRANGER = Path(__file__).with_name("stranger.py")
# Files in the shared home move the job on. Rank 0 looks for them, so that all move on together.
UNTIL = """
    def is_told(name):
        values = array.array("i", [rank() == 0 and os.path.exists(name)])
        address = values.buffer_info()[0]
        buffer = (values, address, address, (1,), _native.DTYPES["int32"])
        _native.allreduce((buffer,), None, "allreduce", None, 0, Sum, 1, 1)
        return values[0]
"""
SETS_UP_AGAIN_AND_AGAIN_THEN_RUNS = """
    init()
    while not is_told("run"):
        assert sum_of_ranks() == 10
        shutdown()
        init()
    while not is_told("finish"):
        assert sum_of_ranks() == 10
    answer()
"""


@pytest.fixture
def hosts():
    with Cluster(2) as cluster:
        yield cluster.hosts


def calls_from(hosts):
    texts = [host.path("/tmp/calls").read_text() for host in hosts]
    return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]


def count_greeted(hosts, **traits):
    greeted = (call for call in calls_from(hosts) if call["received"])
    return sum(traits.items() <= call.items() for call in greeted)


@pytest.mark.parametrize("shm", ["1", "0"])
def test_callers_without_the_secret_get_nothing_and_the_job_goes_on(hosts, shm):
    kinds = ["every address", "one address", *(["shared memory"] if shm == "1" else [])]
    command = (*FOUR, *program(UNTIL + SETS_UP_AGAIN_AND_AGAIN_THEN_RUNS))
    with contextlib.ExitStack() as stack:
        strangers = []
        for host in hosts:
            host.check("touch", "/tmp/calls", other_user=True)
            stranger = ("sh", "-c", 'exec "$@" >/tmp/calls', "-", sys.executable, STRANGER, UID)
            strangers.append(
                stack.enter_context(host.started(*stranger, "/tmp/stop", other_user=True))
            )
        job = stack.enter_context(hosts[0].started(*command, variables={"HOROVOD_SHM": shm}))

        def await_greetings(count, **traits):
            def is_over():
                return job.poll() is not None or count_greeted(hosts, **traits) >= count

            wait_until(is_over, f"{count} greetings for {traits}")

        for kind in kinds:
            await_greetings(20 if kind == "one address" else 3, kind=kind, manner="forged")
        hosts[0].write("run", "")
        await_greetings(CROWD, kind="every address", manner="crowd")
        await_greetings(CROWD, kind="one address", manner="crowd")
        hosts[0].write("finish", "")
        output, errors = job.communicate(timeout=60)
        assert job.returncode == 0, errors.decode()
        for host, process in zip(hosts, strangers):
            host.write("/tmp/stop", "")
            assert process.communicate(timeout=60) == (b"", b"")

    assert answers(output.decode()) == one_job("h1", "h1", "h2", "h2")
    for call in calls_from(hosts):
        greeting, rest = call["received"][:GREETING_BYTES], call["received"][GREETING_BYTES:]
        assert re.fullmatch("(?s)(HVD!.)?", greeting), call
        assert re.fullmatch("(?s)(\x15\x03.\0\x02..)?", rest), call  # A TLS alert.
        assert call["files"] == 0, call


LOOK_THROUGH_PROC = """
import contextlib, json, os, sys
seen = {"cmdline": "", "environ": "", "maps": "", "opened": []}
for pid in filter(str.isdigit, os.listdir("/proc")):
    for name in ("cmdline", "environ", "maps"):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as file:
            seen[name] += file.read()
for path in sys.argv[1:]:
    with contextlib.suppress(PermissionError):
        os.close(os.open(path, os.O_RDONLY))
        seen["opened"].append(path)
print(json.dumps(seen))
"""


def test_another_user_finds_neither_the_secret_nor_the_shared_memory(hosts):
    body = """
    init()
    with open(f"rank-{rank()}", "w") as file:
        json.dump([os.getpid(), os.environ["HOROVOD_SECRET"]], file)
    sum_of_ranks()
    open("ready", "w")
    while not is_told("finish"):
        time.sleep(0.01)
    """
    with hosts[0].started(*FOUR, *program(UNTIL + body)) as job:
        wait_until(hosts[0].path("ready").exists, "the job")
        for host, rank in zip(hosts, (0, 3)):
            pid, secret = json.loads(host.path(f"rank-{rank}").read_text())
            mappings = host.path(f"/proc/{pid}/map_files").iterdir()
            (segment,) = (path for path in mappings if "memfd:hvd" in os.readlink(path))
            assert stat.S_IMODE(segment.stat().st_mode) == 0o600

            doors = [f"/proc/{pid}/{name}" for name in ("mem", "fd", "map_files")]
            look = (sys.executable, "-c", LOOK_THROUGH_PROC, *doors)
            other = json.loads(host.check(*look, f"{doors[2]}/{segment.name}", other_user=True))
            assert "sum_of_ranks" in other["cmdline"]  # It does see the job's processes.
            assert secret not in other["cmdline"] + other["environ"]
            assert "memfd:hvd" not in other["maps"]
            assert other["opened"] == []

            owner = json.loads(host.check(*look))
            assert secret in owner["environ"]
            assert "memfd:hvd" in owner["maps"]
            assert doors[1] in owner["opened"]
        hosts[0].write("finish", "")
        assert job.wait(timeout=60) == 0


def test_a_host_without_the_usual_loopback_network_joins_a_job(hosts):
    hosts[1].administer("ip address flush dev lo; ip address add 127.0.0.1/32 dev lo")
    assert answers(hosts[0].check(*FOUR, *program())) == one_job("h1", "h1", "h2", "h2")
