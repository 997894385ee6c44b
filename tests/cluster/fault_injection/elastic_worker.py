"""An elastic worker without PyTorch, which shares out samples as ElasticSampler does.

Usage: python -m fault_injection.elastic_worker <JSON of the arguments of main>
"""

from __future__ import annotations

import itertools
import json
import random
import sys
import time
from pathlib import Path
from typing import Iterator, Sequence

from fault_injection.exits import install_exit_signals
from fault_injection.journal import note
from fault_injection.operations import total
from fault_injection.training import BATCH, SAMPLES, Learner, train
from horovod.common.durable import File
from horovod.common.elastic import ObjectState, run_fn
from horovod.common.layout import rank, size
from horovod.common.life_cycle import init, shutdown
from horovod.common.objects import broadcast_object
from horovod.common.resume import Export


class ShardedState(ObjectState):
    """Under --resume-dir every rank writes a part, as with a ShardedOptimizer."""

    def _export(self, is_root: bool) -> Export:
        own = json.dumps(self.tokens).encode()
        writers = {f"tokens-{rank()}": lambda stream: stream.write(own)}
        return Export({**super()._export(is_root).writers, **writers}, is_sharded=True)

    def _import(self, is_root: bool, folder: Path, files: Sequence[File]) -> None:
        super()._import(is_root, folder, files)
        for part in folder.glob("tokens-*") if is_root else ():
            assert json.loads(part.read_text()) == self.tokens, "the parts are of different commits"


def main(
    steps_per_commit: int = 1, pause: float = 0.02, reset_pause: float = 0, is_sharded: bool = False
) -> None:
    """`reset_pause` makes a reset last, so that a fault can fall into it."""

    def batches() -> Iterator[list[int]]:
        rest = random.Random(state.epoch).sample(range(SAMPLES), SAMPLES)[state.used :]
        padded = itertools.islice(itertools.cycle(rest), -(-len(rest) // size()) * size())
        own = list(padded)[rank() :: size()]
        return (own[start : start + BATCH] for start in range(0, len(own), BATCH))

    def learn(batch: list[int]) -> None:
        state.weight += total(sum(index**2 for index in batch), "gradients", count=20_000)
        state.used += BATCH * size()

    def begin_epoch(_epoch: int) -> None:
        state.used = 0

    def reset() -> None:
        note("reset")
        time.sleep(random.uniform(0, reset_pause))
        shutdown()
        time.sleep(random.uniform(0, reset_pause))
        init()
        time.sleep(random.uniform(0, reset_pause))

    install_exit_signals()
    note("started")
    init()
    state = (ShardedState if is_sharded else ObjectState)(
        broadcast_object, rank, epoch=0, tokens=[], used=0, weight=0
    )
    learner = Learner(batches, learn, begin_epoch, lambda: state.weight)
    run_fn(train, reset)(state, learner, steps_per_commit, pause)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
