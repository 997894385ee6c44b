"""What 1-bit Adam puts on the wire between two hosts, by the kernel's counters."""

import json

PROGRAM = """
import json, pathlib, torch
import horovod.torch as hvd

def count_bytes():
    hvd.barrier()
    line = pathlib.Path("/proc/net/dev").read_text().partition("eth0:")[2].split()
    return int(line[0]) + int(line[8])

def bytes_per_step(optimizer, steps):
    before = count_bytes()
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 500)).square().sum().backward()
        optimizer.step()
    return (count_bytes() - before) / steps

hvd.init()
model = torch.nn.Sequential(torch.nn.Linear(500, 1001), torch.nn.Linear(1001, 10))
hvd.broadcast_parameters(model.state_dict(), 0)
optimizer = hvd.OneBitAdam(model.parameters(), warmup_steps=2)
bytes_per_step(optimizer, 3)
one_bit = bytes_per_step(optimizer, 10)
exact = bytes_per_step(hvd.DistributedOptimizer(torch.optim.Adam(model.parameters())), 3)
if hvd.rank() == 0:
    pathlib.Path("traffic.json").write_text(json.dumps([exact, one_bit]))
"""
WEIGHTS = 501 * 1001 + 1002 * 10


def test_after_the_warm_up_it_sends_25_times_less_than_float32(two_hosts):
    first = two_hosts[0]
    first.write("traffic.py", PROGRAM)
    first.check("horovodrun", "-np", 2, "-H", "h1:1,h2:1", "python", "traffic.py")
    exact, one_bit = json.loads(first.path("traffic.json").read_text())
    first.check("rm", "traffic.py", "traffic.json")
    # Each way, 4 bytes or a bit for each weight.
    assert 8 * WEIGHTS < exact < 9 * WEIGHTS
    assert WEIGHTS / 4 < one_bit < exact / 25
