"""A rank that times what --resume-dir costs a script that commits after every step.

Usage: time_resume.py <samples> <model>...
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any

import torch
from python_ranks import report
from time_training import BATCH, build
from torch import nn

import horovod.torch as hvd

_WINDOW_SECONDS = 2  # It must outlast a write.
_PAIRS_PER_SAMPLE = 3
_SETTLING_STEPS = 2  # After a switch, until the snapshots reuse each other's memory again.


@hvd.elastic.run
def measure(state: Any, name: str, samples: int, batch: tuple[torch.Tensor, ...]) -> None:
    resumer = state._resumer

    def time_steps(steps: int, is_on: bool = True) -> float:
        state._resumer = resumer if is_on else None
        hvd.barrier()
        start = time.perf_counter()
        for _ in range(steps):
            state.optimizer.zero_grad()
            nn.functional.cross_entropy(state.model(batch[0]), batch[1]).backward()
            state.optimizer.step()
            state.commit()
        state._resumer = resumer
        return time.perf_counter() - start

    time_steps(5)
    resumer._writer.write_and_wait()
    steps = hvd.broadcast_object(int(5 * _WINDOW_SECONDS / time_steps(5)) + 1)

    # The machine's speed drifts, so neighbours in time are compared, in alternating order.
    shares, lost, short = [], [], max(steps // 20, 3)
    for sample in range(samples * _PAIRS_PER_SAMPLE):
        seconds = {}
        for is_on in sample % 2 == 0, sample % 2 == 1:
            time_steps(_SETTLING_STEPS, is_on)
            seconds[is_on] = time_steps(short, is_on)
        shares.append(seconds[True] / seconds[False] - 1)
    for sample in range(samples):
        for writes in sample % 2 == 0, sample % 2 == 1:
            resumer._due = 0 if writes else float("inf")
            seconds[writes] = time_steps(steps)
            if any(resumer.votes()[1:]):
                sys.exit("a write has outlasted its window")
        lost.append(seconds[True] - seconds[False])
    report(hvd.rank(), f"{name}:commits", [statistics.median(shares)])
    report(hvd.rank(), f"{name}:write", lost)


def main() -> None:
    hvd.init()
    torch.set_num_threads(1)
    for name in sys.argv[2:]:
        model, shape = build(name)
        optimizer = hvd.DistributedOptimizer(torch.optim.Adam(model.parameters(), 1e-5))
        batch = torch.randn(BATCH, *shape), torch.randint(10, (BATCH,))
        measure(hvd.elastic.TorchState(model, optimizer), name, int(sys.argv[1]), batch)


if __name__ == "__main__":
    main()
