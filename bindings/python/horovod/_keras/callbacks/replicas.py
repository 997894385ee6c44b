"""This rank's replica of a model in `fit`, as our own callbacks see it."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from horovod._keras import model_state
from horovod._keras.backends import backend
from horovod._keras.callbacks.broadcast import BroadcastGlobalVariablesCallback
from horovod._keras.layers import layers_of, name_of
from horovod._keras.optimizer import internals
from horovod._keras.optimizer.mixin import distribution_of
from horovod.common.array_replicas import ReplicaCheck
from horovod.common.layout import rank
from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Sum
from horovod.numpy.collectives import allreduce


class Replica:
    """The model of one call of `fit`.

    Args:
        model: This rank's model.
        process_set: The ranks that call `fit` together.
        callbacks: The user's callbacks.
    """

    def __init__(self, model: Any, process_set: ProcessSet, callbacks: Sequence[Any]) -> None:
        self.model, self.process_set = model, process_set
        self.check = ReplicaCheck(process_set)
        self.optimizers = model_state.training_optimizers_of(model)
        self.distributions = list(
            dict.fromkeys(filter(None, map(distribution_of, self.optimizers)))
        )
        self._broadcasters = [
            each for each in callbacks if isinstance(each, BroadcastGlobalVariablesCallback)
        ]

    def awaits_broadcast(self) -> bool:
        """Return whether a callback has yet to make the ranks' models equal."""
        return not all(each.broadcast_done for each in self._broadcasters)

    def is_reduced(self) -> bool:
        """Return whether the ranks are known to reduce their gradients, by whatever means."""
        return bool(self.distributions or self._by_tape() or self.check.monitor.has_found_equal)

    def reducing_set(self) -> ProcessSet:
        """Return the set in which the step reduces. A tape may use a different set than `fit`."""
        sets = {each for _, each in self._by_tape() if each is not None}
        return sets.pop() if len(sets) == 1 and not self.distributions else self.process_set

    def local_variables(self, process_set: ProcessSet) -> list[Any]:
        """Return the variables that are not meant to be equal on all ranks of this set."""
        local = model_state.local_variables_of(self.optimizers)
        local += [each for callback in self._broadcasters for each in callback._local]
        local += [each for each, reduced_in in self._by_tape() if reduced_in is not process_set]
        # A layer whose weights are all local also keeps its own statistics.
        keys = set(map(backend.key_of, local))
        for layer in layers_of(self.model).values() if keys else ():
            trained = getattr(layer, "trainable_weights", ()) if layer is not self.model else ()
            if trained and keys.issuperset(map(backend.key_of, trained)):
                local += layer.non_trainable_weights
        return local

    def read(self, variables: Sequence[Any]) -> list[Any]:
        """Return the current values, even in the middle of an epoch."""
        backend.fetch_variables(self.model)
        return backend.read(variables)

    def read_rates(self) -> list[float]:
        """Return the optimizers' learning rates."""
        rates = [each for one in self.optimizers for each in internals.rate_variables_of(one)]
        return list(map(float, self.read(rates)))

    def compare(self) -> None:
        """Run the replica check. Every rank that is not in `join` calls this."""
        backend.finish_steps()
        local = set(map(backend.key_of, self.local_variables(self.process_set)))
        shared = (each for each in self._trained() if backend.key_of(each) not in local)
        weights = (
            (name_of(each), self.read([each])[0]) for each in shared if not backend.is_sharded(each)
        )
        self.check.compare("fit", weights, self.read_rates())

    def _trained(self) -> list[Any]:
        return list(self.model.trainable_variables) if model_state.weights_of(self.model) else []

    def _by_tape(self) -> list[tuple[Any, ProcessSet | None]]:
        """Return the variables that a tape has seen, each with the set in which it reduces."""
        has_own_step = model_state.has_own_step(self.model)
        return backend.reductions_by_tapes(self._trained()) if has_own_step else []


def exchange_rows(process_set: ProcessSet, occasion: str, *values: float) -> dict[int, Any]:
    """Return each rank's `values`. It uses an allreduce, so ranks in `join` are just left out."""
    backend.finish_steps()
    ranks = process_set.ranks or []
    table = np.zeros((len(ranks), 1 + len(values)))
    table[ranks.index(rank())] = 1, *values
    table = allreduce(table, name=f"fit: {occasion}", op=Sum, process_set=process_set)
    return {each: row[1:] for each, row in zip(ranks, table) if row[0]}
