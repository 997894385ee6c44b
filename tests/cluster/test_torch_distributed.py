"""Scripts for torch.distributed, which never mention Horovod, on two hosts."""

import re
import sys

import pytest
from lab import Cluster

SCRIPT = """
import os, pathlib, socket, sys, time, torch, torch.distributed as dist

for backend in sys.argv[1:]:
    dist.init_process_group(backend)
    total = torch.tensor([dist.get_rank() + 1.0])
    dist.all_reduce(total, async_op=True).get_future().wait()
    sys.stdout.write(f"{backend} sums to {total.item():g}\\n")
    dist.barrier()
    dist.destroy_process_group()
    if backend == "gloo":
        # PyTorch reopens its store on the same port. Wait until the old one has closed, or rank 1
        # may connect to that.
        closed = pathlib.Path("store-closed")
        if os.environ["RANK"] == "1":
            place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            while socket.socket().connect_ex(place) == 0:
                time.sleep(0.01)
            closed.touch()
        while not closed.exists():
            time.sleep(0.01)
"""
# What PyTorch's store does, without the seconds that importing it takes.
MEET = """
import os, socket, time
place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if os.environ["RANK"] == "0":
    print("met", socket.create_server(("", place[1])).accept()[0].recv(9).decode())
else:
    while (client := socket.socket()).connect_ex(place):
        time.sleep(0.01)
    client.send(socket.gethostname().encode())
"""


@pytest.fixture(scope="module")
def hosts():
    with Cluster(2) as cluster:
        for host in cluster.hosts:
            host.write("script.py", SCRIPT)
        yield cluster.hosts


def sums(output):
    return sorted(re.findall(r"(\w+) sums to (\d+)", output))


@pytest.mark.parametrize(("first", "second"), [("h1", "h2"), ("h2", "h1")])
def test_master_addr_leads_to_rank_0_wherever_it_runs(hosts, first, second):
    output = hosts[0].check(
        "horovodrun", "-np", 2, "-H", f"{first}:1,{second}:1", sys.executable, "-c", MEET
    )
    assert f"met {second}" in output


def test_horovodrun_starts_a_script_on_gloo_and_again_on_hvd(hosts):
    job = "horovodrun", "-np", 2, "-H", "h2:1,h1:1", sys.executable, "script.py"
    output = hosts[0].check(*job, "gloo", "hvd")
    assert sums(output) == [("gloo", "3")] * 2 + [("hvd", "3")] * 2


def test_the_backend_works_under_torchrun_and_after_being_destroyed(hosts):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--master_addr=h1"
    output = hosts[0].check(*torchrun, "--nproc_per_node=2", "script.py", "hvd", "hvd")
    assert sums(output) == [("hvd", "3")] * 4
