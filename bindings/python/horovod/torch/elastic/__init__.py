"""Elastic training, which continues when workers join or leave.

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
    """Decorate `func(state, ...)`, so that it is called again whenever the workers change.

    Before each call, rank 0's state is copied to every rank. After a failure that is the last
    committed state, and otherwise the current one. Call `init` first.
    """

    @functools.wraps(func)
    def attempt(*args: Any, **kwargs: Any) -> _Result:
        try:
            return func(*args, **kwargs)
        except PermanentHorovodInternalError:
            raise
        except HorovodInternalError:
            # Abandon the open rounds. Restoring would finish them with zeros, and healthy ranks
            # would step with those.
            for watcher in live_watchers():
                watcher.abandon()
            raise

    return run_fn(attempt, _reset)


def _reset() -> None:
    rejoin()
    for watcher in live_watchers():
        watcher.reset_after_rejoin()
