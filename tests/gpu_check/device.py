"""What the parts for PyTorch share: this rank's GPU, and ways to hold it up."""

import contextlib
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist

import horovod.torch as hvd
from gpu_check import marks

IS_REHEARSAL = "GPU_CHECK_REHEARSAL" in os.environ
# A real GPU's clock is at most about this fast, and the simulated one has exactly 1 GHz.
CYCLES_PER_SECOND = 1e9 if IS_REHEARSAL else 2e9

_group_numbers = itertools.count()


def join():
    torch.cuda.set_device(int(os.environ["HOROVOD_LOCAL_RANK"]) % torch.cuda.device_count())
    # TF32 has 10 bits of mantissa, and would need tolerances that hide faults.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # CUDA loads a kernel at its first launch, and may wait for all running kernels to do so.
    hold(0)
    torch.cuda.synchronize()
    print(
        f"process {os.getpid()} has GPU {torch.cuda.current_device()} of",
        os.environ.get("CUDA_VISIBLE_DEVICES", "all"),
    )
    hvd.init()


def hold(seconds):
    """Keeps the current stream busy for at least that long. The host does not wait."""
    torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))


def scratch_file(name):
    """Returns a path that is the same on all ranks, and new in each job."""
    return Path(os.environ["GPU_CHECK_SCRATCH"], name)


def note(text):
    if hvd.rank() == 0:
        marks.write(marks.NOTE, text)


@contextlib.contextmanager
def process_group(backend):
    """Starts torch.distributed. Its ranks meet through a file, which needs no name service."""
    store = scratch_file(f"store-{next(_group_numbers)}").as_uri()
    dist.init_process_group(backend, store, rank=hvd.rank(), world_size=hvd.size())
    yield
    torch.cuda.synchronize()
    dist.destroy_process_group()
