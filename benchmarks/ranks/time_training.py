"""A rank that times training steps by turns: alone, with Roundel, and with DDP.

Usage: time_training.py <samples> <model>:<steps per sample>...

All ranks step at once, also when they are "alone". The "bare" way is one allreduce after backward,
without any of the optimizer's checks. Every way frees its gradients at the end of a step, so all of
them get their memory from Roundel's pool, and none pays for page faults.
"""

from __future__ import annotations

import copy
import sys
import time
from typing import Any, Callable

import torch
from python_ranks import join_torch, report, report_added, take_turns
from torch import Tensor, nn

import horovod.torch as hvd

BATCH = 64


def build(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """Return a model and the shape of one input."""
    if name == "mlp":  # 12.5 million parameters.
        hidden = [layer for _ in range(2) for layer in (nn.Linear(2304, 2304), nn.ReLU())]
        return nn.Sequential(nn.Linear(784, 2304), nn.ReLU(), *hidden, nn.Linear(2304, 10)), (784,)
    features = nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(10, 20, 5)
    head = nn.Flatten(), nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, 10)
    return nn.Sequential(*features, nn.MaxPool2d(2), nn.ReLU(), *head), (1, 28, 28)


class Trainer:
    reduces_by_hand = False

    def __init__(self, model: nn.Module, wrap: Callable[[Any, nn.Module], Any] | None) -> None:
        self.model = model
        self.parameters: list[Any] = list(model.parameters())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.5)
        self.optimizer = optimizer if wrap is None else wrap(optimizer, model)

    def time_steps(self, steps: int, inputs: Tensor, labels: Tensor) -> float:
        hvd.allreduce(torch.zeros(1), name="start")
        start = time.perf_counter()
        for _ in range(steps):
            nn.functional.cross_entropy(self.model(inputs), labels).backward()
            if self.reduces_by_hand:
                hvd.grouped_allreduce_([each.grad for each in self.parameters], name="by hand")
            self.optimizer.step()
            self.optimizer.zero_grad()
        seconds = torch.tensor([(time.perf_counter() - start) / steps])
        return float(hvd.allgather(seconds, name="seconds").max())

    def weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()


def distribute(optimizer: Any, model: nn.Module) -> Any:
    return hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())


def measure(case: str, samples: int, group: Any) -> None:
    name, steps = case.split(":")
    torch.manual_seed(0)
    model, shape = build(name)
    trainers = {"alone": Trainer(model, None), "hvd": Trainer(copy.deepcopy(model), distribute)}
    for views in (False, True):
        ddp = nn.parallel.DistributedDataParallel(
            copy.deepcopy(model), gradient_as_bucket_view=views, static_graph=views
        )
        trainers["ddp-views" if views else "ddp"] = Trainer(ddp, None)
    on_hvd = nn.parallel.DistributedDataParallel(copy.deepcopy(model), process_group=group)
    trainers["ddp-hvd"] = Trainer(on_hvd, None)
    trainers["bare"] = Trainer(copy.deepcopy(model), None)
    trainers["bare"].reduces_by_hand = True
    torch.manual_seed(1 + hvd.rank())
    batch = torch.randn(BATCH, *shape), torch.randint(10, (BATCH,))

    seconds = take_turns(trainers, samples, lambda each: each.time_steps(int(steps), *batch))
    for way in ("hvd", "ddp-hvd", "bare"):
        if not torch.allclose(trainers[way].weights(), trainers["ddp"].weights(), atol=1e-4):
            sys.exit(f"the weights of {way} differ from DDP's for {case}")
    # One unchanged script on either backend.
    backends = {"alone": seconds["alone"], "hvd": seconds.pop("ddp-hvd"), "gloo": seconds["ddp"]}
    report_added(hvd.rank(), f"{case}:DDP", backends, "Gloo")
    bare = [time - alone for time, alone in zip(seconds.pop("bare"), seconds["alone"])]
    report(hvd.rank(), f"{case}/Bare", bare)
    report_added(hvd.rank(), case, seconds, "DDP")


def main() -> None:
    samples, *cases = sys.argv[1:]
    torch.set_num_threads(1)
    hvd.init()
    join_torch()
    group = torch.distributed.new_group(backend="hvd")
    for case in cases:
        measure(case, int(samples), group)


if __name__ == "__main__":
    main()
