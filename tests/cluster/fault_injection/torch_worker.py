"""An elastic worker with TorchState, ElasticSampler and DistributedOptimizer.

Usage: python -m fault_injection.torch_worker <JSON of the arguments of main>
"""

from __future__ import annotations

import json
import sys
from typing import Iterator

from fault_injection.exits import install_exit_signals
from fault_injection.journal import note
from fault_injection.training import BATCH, SAMPLES, Learner, train


def main(steps_per_commit: int = 1, pause: float = 0.02, is_sharded: bool = False) -> None:
    install_exit_signals()
    note("started")
    # Only now, so that a fault can fall into these seconds.
    import torch

    import horovod.torch as hvd

    def batches() -> Iterator[list[int]]:
        return iter(torch.utils.data.BatchSampler(state.sampler, BATCH, drop_last=False))

    def learn(batch: list[int]) -> None:
        optimizer.zero_grad()
        model(-torch.tensor(batch, dtype=torch.float64).square()[:, None]).sum().backward()
        optimizer.step()
        state.sampler.record_batch(0, BATCH)

    hvd.init()
    model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
    torch.nn.init.zeros_(model.weight)
    wrap = hvd.ShardedOptimizer if is_sharded else hvd.DistributedOptimizer
    optimizer = wrap(torch.optim.SGD(model.parameters(), lr=1), op=hvd.Sum)
    sampler = hvd.elastic.ElasticSampler(range(SAMPLES))
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, tokens=[])
    state.register_reset_callbacks([lambda: note("reset")])
    learner = Learner(batches, learn, sampler.set_epoch, model.weight.item)
    hvd.elastic.run(train)(state, learner, steps_per_commit, pause)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
