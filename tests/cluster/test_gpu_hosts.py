"""A job on two hosts with simulated GPUs, whose NCCL crosses the network between them."""

import re

from gpu_double import HERE, VARIABLES
from rank_report import program

WORKER = f"""
import signal
sys.path.append({str(HERE)!r})
from gpu_double import Vector, count, double
from horovod.common.gpus import confirm_gpu_results
from horovod.common.reduce_ops import Adasum
from horovod.common.waiting import barrier

def result(values, *call, **options):
    return Vector(local_rank(), values).run(*call, **options).read()

init()
me = rank()
assert result([me, 1], "allreduce", Sum, 1, 1) == [3, 3]
assert result([me], "broadcast", 2) == [2]
assert result([me] * me, "allgather") == [1, 2, 2]
assert result([me, me + 3, me + 6], "alltoall", 3, None) == [3 * me + each for each in range(3)]
assert result([0, 1, 2], "reducescatter", Sum, 1, 1, output=Vector(local_rank(), [0])) == [3 * me]
# The mean of the first host is orthogonal to the second's, so Adasum adds them.
assert result([[1, 0], [3, 0], [0, 5]][me], "allreduce", Adasum, 1, 1) == [2, 5]
if me == 0:
    result([7], "send", 2)
if me == 2:
    assert result([0], "recv", 0) == [7]
assert count("nccl_calls") > 0
confirm_gpu_results()

signal.signal(signal.SIGTERM, signal.SIG_IGN)
if me == 2:
    double.hold(0, None)
Vector(local_rank(), [1]).run("allreduce", Sum, 1, 1)
try:
    barrier()
    if me == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    confirm_gpu_results()
except HorovodInternalError as error:
    shutdown()
    print("left with", count("live_comms"), "communicators:", error, flush=True)
"""


def test_every_collective_and_then_a_killed_rank(two_hosts):
    options = "-np", "3", "-H", "h1:2,h2:1", "--network-interface", "eth0"
    variables = {**VARIABLES, "HOROVOD_ENABLE_ASYNC_COMPLETION": "1"}
    result = two_hosts[0].run("horovodrun", *options, *program(WORKER), variables=variables)
    reports = re.findall(r"left with 0 communicators: .*rank 2 on h2 .*killed", result.stdout)
    assert len(reports) == 2, result.stdout + result.stderr
    assert "staged" not in result.stderr
    assert result.returncode != 0
