"""One rank of a check: `python -m gpu_check.rank NAME`."""

import os
import signal
import sys
import time

import torch

import horovod.torch as hvd
from gpu_check import speed, stress
from gpu_check.conformance import Conformance


def conformance():
    # The last is too large to be fused.
    Conformance(torch.Tensor.cuda, torch.Tensor.cpu, (0, 1, 1000, 70_001, 9 << 20)).run()


def streams():
    stress.stream_order()
    stress.allocator()


def kill():
    """The last rank dies with its part queued behind a long kernel, so the others' kernels wait."""
    tensor = hvd.allreduce(torch.ones(1 << 20, device="cuda"))
    torch.cuda.synchronize()
    if hvd.rank() == hvd.size() - 1:
        stress.dawdle(3000)
        hvd.allreduce_async_(tensor)
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        while True:
            hvd.allreduce_(tensor)
            torch.cuda.synchronize()
    except hvd.HorovodInternalError as error:
        torch.cuda.synchronize()
        print(f"out of every kernel: {error}")


hvd.init()
torch.cuda.set_device(hvd.rank() % torch.cuda.device_count())
{"conformance": conformance, "streams": streams, "kill": kill, "speed": speed.compare}[
    sys.argv[1]
]()
