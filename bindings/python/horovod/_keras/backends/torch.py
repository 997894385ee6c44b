"""Keras 3 on PyTorch."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Sequence

import numpy as np
import torch

import horovod.torch as hvd
from horovod._keras.backends.grouped_reducer import GroupedReducer
from horovod._keras.backends.interface import Backend, Function, Reducer, has_64_bits
from horovod._keras.library import keras
from horovod._keras.settings import Settings
from horovod.torch import compiling


class _Reducer(GroupedReducer):
    def _exchange(self, gradients: list[Any], variables: list[Any]) -> list[Any]:
        own = [each is not None for each in gradients]
        # If this rank has all gradients, the header cannot change what is sent, so start sending
        # now.
        sent = self._start(gradients) if all(own) else None
        is_used, is_check_due = self._agree(self._describe(variables), own)
        if sent is None and any(is_used):
            # This rank's data may have taken another path through the model. Send zeros for what it
            # lacks.
            sent = self._start(
                torch.zeros_like(variable.value) if gradient is None else gradient
                for gradient, variable, used in zip(gradients, variables, is_used)
                if used
            )
        reduced, contexts = ((), ()) if sent is None else (hvd.synchronize(sent[0]), sent[1])
        results = map(self._settings.compression.decompress, reduced, contexts)
        if is_check_due:
            values = [each.value for each in variables]
            self._check_replicas(variables, values, [each.value for each in self._rates()])
        return [next(results) if used else None for used in is_used]

    def _start(self, gradients: Iterable[Any]) -> tuple[int, Sequence[Any]]:
        """Start the allreduce. Return its handle, and the contexts for decompression."""
        settings = self._settings
        plain = [each.detach() if each.requires_grad else each for each in gradients]
        tensors, contexts = zip(*map(settings.compression.compress, plain))
        handle = hvd.grouped_allreduce_async(
            list(tensors),
            name=settings.name,
            op=settings.op,
            prescale_factor=self._prescale,
            postscale_factor=self._postscale,
            process_set=settings.process_set,
        )
        return handle, contexts


class _Torch(Backend):
    compression = hvd.Compression

    def make_reducer(self, settings: Settings, rates: Callable[[], Sequence[Any]]) -> Reducer:
        return _Reducer(settings, rates)

    def allreduce(
        self, value: Any, name: str | None, op: int, pre: float, post: float, compression: Any
    ) -> Any:
        return hvd.allreduce(_tensor(value), None, name, compression, op, pre, post)

    def allgather(self, value: Any, name: str | None) -> Any:
        return hvd.allgather(_tensor(value), name)

    def broadcast(self, value: Any, root_rank: int, name: str | None) -> Any:
        return hvd.broadcast(_tensor(value), root_rank, name)

    def reducescatter(self, value: Any, name: str | None, op: int) -> Any:
        return hvd.reducescatter(_tensor(value), name, op=op)

    def run_elastically(self, func: Callable[..., Any]) -> Callable[..., Any]:
        return hvd.elastic.run(func)

    def skip_step(self, model: Any, arguments: Sequence[Any], logs: Any) -> Any:
        return logs  # The caller has fetched the data already.

    def as_written(self, function: Function) -> Function:
        return compiling.eager(function)


def _tensor(value: Any) -> Any:
    # Unless it is told the type, Keras casts 64 bits to 32.
    value = np.asarray(value) if has_64_bits(value) else value
    is_wide = str(getattr(value, "dtype", "")).endswith("64")
    return keras.ops.convert_to_tensor(value, value.dtype if is_wide else None)


ADAPTER = _Torch()
