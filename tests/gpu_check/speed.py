"""Parts that measure DistributedOptimizer beside DDP on NCCL. The goal is to need no more."""

import contextlib
import functools
import gc
import os
import statistics
import time
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import horovod.torch as hvd
from gpu_check import marks
from gpu_check.device import IS_REHEARSAL, note, process_group
from horovod import _native

ALONE, ROUNDEL, DDP, DDP_WITH_VIEWS = "alone", "Roundel", "DDP", "DDP with bucket views"


class Shape(NamedTuple):
    """A stack of layers, and the rows of its batch."""

    width: int
    depth: int
    rows: int
    tokens: int = 0  # If each row has tokens, the layers are those of a transformer.


MANY_SMALL = Shape(8, 10, 4) if IS_REHEARSAL else Shape(64, 100, 64)
FEW_LARGE = Shape(64, 3, 8) if IS_REHEARSAL else Shape(1024, 12, 2048)
# It has the size of BERT-base. The GPU limits it with the large batch, and the host with the small.
TRANSFORMERS = [Shape(64, 1, 2, 4)] if IS_REHEARSAL else [Shape(768, 12, n, 512) for n in (32, 4)]
# DDP builds its buckets anew in its second step.
WARM_UP_STEPS = 3


def make_model(shape):
    def make_layer(width):
        if not shape.tokens:
            return nn.Linear(width, width)
        return nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)

    return nn.Sequential(*(make_layer(shape.width) for _ in range(shape.depth)))


class Contender:
    def __init__(self, name, shape):
        torch.manual_seed(0)
        self.model, self._is_transformer = make_model(shape).cuda(), shape.tokens > 0
        self.batch = torch.randn(shape.rows, shape.tokens or 1, shape.width).squeeze(1).cuda()
        make_optimizer = torch.optim.AdamW if self._is_transformer else torch.optim.SGD
        self.optimizer = make_optimizer(self.model.parameters(), 1e-4)
        if name == ROUNDEL:
            self.optimizer = hvd.DistributedOptimizer(self.optimizer, self.model.named_parameters())
        elif name != ALONE:
            has_views = name == DDP_WITH_VIEWS
            self.model = DistributedDataParallel(self.model, gradient_as_bucket_view=has_views)
        self.run(WARM_UP_STEPS)

    def compute_gradients(self):
        self.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, self._is_transformer and not IS_REHEARSAL):
            loss = self.model(self.batch).float().square().mean()
        loss.backward()
        if self._is_transformer:
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)

    def run(self, steps):
        """Returns the seconds per step. It leaves the GPU idle, so contenders never overlap."""
        torch.cuda.synchronize()
        hvd.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            self.compute_gradients()
            self.optimizer.step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    def time_host(self):
        """Returns the seconds for which a step occupies the host, without its waits for results."""
        waits = []

        def timed(wait, handle):
            start = time.perf_counter()
            outcome = wait(handle)
            waits.append(time.perf_counter() - start)
            return outcome

        names = "wait", "wait_on_stream"
        timers = {name: functools.partial(timed, getattr(_native, name)) for name in names}
        torch.cuda.synchronize()
        hvd.barrier()
        with mock.patch.multiple(_native, **timers):
            start = time.perf_counter()
            self.compute_gradients()
            self.optimizer.step()
            seconds = time.perf_counter() - start
        torch.cuda.synchronize()
        return seconds - sum(waits)


def measure_by_turns(shape, samples, measure):
    """Returns each contender's median. Taking turns spreads any drift over all of them."""
    contenders = {name: Contender(name, shape) for name in (ALONE, ROUNDEL, DDP)}
    gc.collect()  # After the imports a full collection is due, and it would fall into a sample.
    rounds = [
        {name: measure(each) for name, each in contenders.items()}
        for _ in range(2 if IS_REHEARSAL else samples)
    ]
    print("seconds:", rounds)
    return {name: statistics.median(each[name] for each in rounds) for name in contenders}


def report(what, figures, unit, caveat=None):
    """A figure with a caveat is shown, but not judged."""
    listed = ", ".join(f"{name} {value:.2f} {unit}" for name, value in figures.items())
    if IS_REHEARSAL:
        caveat = "meaningless in a rehearsal"
    note(f"{what}: {listed}" + (f" ({caveat})" if caveat else ""))
    if hvd.rank() == 0 and not caveat and figures[ROUNDEL] > figures[DDP]:
        marks.write(marks.MISSED, f"{what} is above DDP's")


def describe(shape):
    sizes = [each.numel() * 4 / 2**20 for each in make_model(shape).parameters()]
    batch = f", and {shape.rows} x {shape.tokens} tokens" if shape.tokens else ""
    return f"{len(sizes)} gradients of {sum(sizes):.1f} MiB in all{batch}"


def peak_memory():
    # With a large batch, the peak would come from the activations and hide the reduction's memory.
    shape = FEW_LARGE._replace(rows=8)
    Contender(ALONE, shape)  # The first contender would pay for the workspaces that cuBLAS keeps.
    baseline, peaks = count_lasting_bytes(), {}
    for name in ALONE, DDP, DDP_WITH_VIEWS, ROUNDEL:
        leftover = count_lasting_bytes() - baseline
        assert leftover < 2**20, f"earlier contenders have left {leftover} bytes to {name}"
        # A group holds on to the tensors of its last operations, so each DDP gets its own.
        with process_group("nccl") if name in (DDP, DDP_WITH_VIEWS) else contextlib.nullcontext():
            peaks[name] = (measure_peak(Contender(name, shape)) - baseline) / 2**20
    report(f"Peak memory with {describe(shape)}", peaks, "MiB")


def count_lasting_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def measure_peak(contender):
    # DDP's start-up leaves tensors in its group. They are freed by the first operation after the
    # group's watchdog has found them, and it looks every 100 ms.
    time.sleep(0.5)
    contender.run(1)
    torch.cuda.reset_peak_memory_stats()
    contender.run(3)
    # Unlike allocated bytes, active bytes include those that wait for another stream.
    return torch.cuda.memory_stats()["active_bytes.all.peak"]


def host_time():
    with process_group("nccl"):
        seconds = measure_by_turns(MANY_SMALL, 41, Contender.time_host)
    gradients = 2 * MANY_SMALL.depth
    added = {name: (seconds[name] - seconds[ALONE]) / gradients * 1e6 for name in (ROUNDEL, DDP)}
    report(f"The host's time for each of {gradients} gradients", added, "us")


def step_time():
    """On one rank, whose job must be elastic to reduce at all, it shows all but the transfer."""
    is_shared = hvd.size() > torch.cuda.device_count()
    caveat = "bound by NCCL's sockets on a shared GPU, so not judged" if is_shared else None
    if "HOROVOD_ENABLE_ASYNC_COMPLETION" in os.environ:
        caveat = caveat or "not the default, so not judged"
    steps = 1 if IS_REHEARSAL else 4 if is_shared else 10
    with process_group("nccl"):
        for shape in [MANY_SMALL, FEW_LARGE] + ([] if is_shared else TRANSFORMERS):
            seconds = measure_by_turns(shape, 7, lambda contender: contender.run(steps))
            milliseconds = {name: 1e3 * each for name, each in seconds.items()}
            report(f"A step with {describe(shape)}", milliseconds, "ms", caveat)
