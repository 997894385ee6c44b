"""Training that goes on when workers come and go.

A script keeps its progress in a state, and commits it now and then:

    @hvd.elastic.run
    def train(state):
        while state.step < steps:
            take_a_step()
            state.step += 1
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer, step=0))
"""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar

from horovod.common.elastic import ObjectState, State, run_fn
from horovod.common.exceptions import HorovodInternalError, PermanentHorovodInternalError
from horovod.common.life_cycle import rejoin
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.state import TorchState
from horovod.torch.gradients.watcher import live_watchers

__all__ = ["ElasticSampler", "ObjectState", "State", "TorchState", "run"]

_Result = TypeVar("_Result")


def run(func: Callable[..., _Result]) -> Callable[..., _Result]:
    """Decorate `func(state, ...)`, so that it starts again whenever the workers change.

    Each start finds rank 0's state on every rank: as last committed after a failure, and else as
    it was. Call `init` first.
    """

    @functools.wraps(func)
    def attempt(*args: Any, **kwargs: Any) -> _Result:
        try:
            return func(*args, **kwargs)
        except PermanentHorovodInternalError:
            raise
        except HorovodInternalError:
            # Or restoring would finish the round, and healthy ranks would step with its zeros.
            for watcher in live_watchers():
                watcher.abandon()
            raise

    return run_fn(attempt, _reset)


def _reset() -> None:
    rejoin()
    for watcher in live_watchers():
        watcher.start_afresh()
