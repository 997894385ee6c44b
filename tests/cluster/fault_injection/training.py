"""The loop of an elastic worker, with or without PyTorch. It notes all that `audit` needs.

Each generation draws a token, and the state lists the token of every step that it contains. So
the journal shows which of several attempts at a step has lasted.
"""

from __future__ import annotations

import os
import time
from typing import Any, Callable, Iterator, NamedTuple

from fault_injection.journal import FINISH, note
from fault_injection.operations import total
from horovod.common.exceptions import HorovodInternalError
from horovod.common.layout import rank, size

SAMPLES = 61
BATCH = 2


class Learner(NamedTuple):
    batches: Callable[[], Iterator[list[int]]]  # This rank's, for the rest of the epoch.
    learn: Callable[[list[int]], None]  # Adds every rank's squares to the weight.
    begin_epoch: Callable[[int], None]
    weight: Callable[[], float]


def train(state: Any, learner: Learner, steps_per_commit: int, pause: float) -> None:
    """`state` has `epoch` and `tokens`."""
    try:
        token = total(int.from_bytes(os.urandom(5), "little"), "token")
        note("training", rank=rank(), size=size(), token=token, step=len(state.tokens))
        while True:
            for batch in learner.batches():
                step = len(state.tokens)
                place = {"epoch": state.epoch, "rank": rank(), "size": size()}
                note("step", step=step, token=token, batch=batch, **place)
                learner.learn(batch)
                state.tokens.append(token)
                time.sleep(pause)
                if step % steps_per_commit == 0:
                    state.commit()
                    note("committed", step=step, token=token, size=size())
            state.epoch += 1
            learner.begin_epoch(state.epoch)
            if total(os.path.exists(FINISH), "finish"):
                note("done", tokens=state.tokens, epochs=state.epoch, weight=learner.weight())
                return
    except HorovodInternalError as error:
        note("error", message=str(error))
        raise
