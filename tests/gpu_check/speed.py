"""Times a training step under DistributedOptimizer and under DDP on NCCL, by turns."""

import copy
import os
import socket
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import horovod.torch as hvd

STEPS, SAMPLES = 20, 7


def start_process_group():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = hvd.broadcast_object(probe.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("nccl", rank=hvd.rank(), world_size=hvd.size())


def seconds_per_step(model, optimizer, batch):
    torch.cuda.synchronize()
    hvd.barrier()
    start = time.perf_counter()
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / STEPS


def compare():
    start_process_group()
    for name, width, depth in ("200 small gradients", 64, 100), ("13M parameters", 1024, 12):
        ours = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).cuda()
        alone, theirs = (
            copy.deepcopy(ours),
            nn.parallel.DistributedDataParallel(copy.deepcopy(ours)),
        )
        models = {"alone": alone, "Roundel": ours, "DDP": theirs}
        optimizers = {key: torch.optim.SGD(each.parameters(), 1e-3) for key, each in models.items()}
        optimizers["Roundel"] = hvd.DistributedOptimizer(
            optimizers["Roundel"], ours.named_parameters()
        )
        batch = torch.randn(256, width, device="cuda")
        samples = [
            {key: seconds_per_step(models[key], optimizers[key], batch) for key in models}
            for _ in range(1 + SAMPLES)
        ][1:]
        medians = {key: statistics.median(each[key] for each in samples) for key in models}
        if hvd.rank() == 0:
            times = ", ".join(f"{key} {1e3 * seconds:.2f} ms" for key, seconds in medians.items())
            ratio = medians["Roundel"] / medians["DDP"]
            print(f"figure: {name}: {times}; Roundel / DDP = {ratio:.2f}")
    dist.destroy_process_group()
