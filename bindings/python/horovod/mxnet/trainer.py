"""Gluon's trainer, with the average over the ranks in the place of a kvstore."""

from __future__ import annotations

import warnings
from typing import Any

import mxnet as mx

from horovod.common.compression import Compressor
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Average, Max
from horovod.mxnet.arrays import NDArray, copy, handling_arrays
from horovod.mxnet.collectives import allreduce
from horovod.mxnet.compression import Compression
from horovod.mxnet.gradients import Exchange, check_options
from horovod.mxnet.optimizer import DistributedOptimizer, unwrap


class DistributedTrainer(mx.gluon.Trainer):  # type: ignore[misc]
    """A `gluon.Trainer` whose `step` and `allreduce_grads` average gradients over the ranks.

    Args:
        params: As for `gluon.Trainer`. Ranks match them by position, those of a dict once sorted.
        optimizer: An optimizer or its name. A `DistributedOptimizer` is unwrapped, with a warning.
        optimizer_params: The arguments for an optimizer that is given by name.
        compression: Applied to each gradient for its trip.
        gradient_predivide_factor: Divides gradients before the sum, and multiplies their average.
        prefix: Comes before the names of operations. Give each trainer of a job its own.
        num_groups: Into how many operations the gradients are cut. 0: one for each.
        process_set: The ranks that train together.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        optimizer_params: dict[str, Any] | None = None,
        compression: Compressor = Compression.none,
        gradient_predivide_factor: float = 1.0,
        prefix: str | None = None,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        check_options(gradient_predivide_factor, num_groups)
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "DistributedTrainer averages gradients itself, so it has unwrapped the "
                "DistributedOptimizer; pass the plain optimizer",
                stacklevel=2,
            )
            optimizer = unwrap(optimizer)
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        factors = 1 / gradient_predivide_factor, gradient_predivide_factor
        self._exchange = Exchange(
            Average, *factors, num_groups, process_set, compression, prefix or ""
        )

    def step(self, batch_size: float, ignore_stale_grad: bool = False) -> None:
        """Average the gradients, and update. `batch_size` is that of this rank.

        With `ignore_stale_grad`, a parameter is updated on all ranks if any has a gradient for it.
        """
        if ignore_stale_grad and self._exchange.has_peers:
            self._agree_on_stale_gradients()
        super().step(batch_size, ignore_stale_grad)

    def _allreduce_grads(self) -> None:
        by_device = {index: each.list_grad() for index, each in self._trained().items()}
        with handling_arrays():
            for first, *others in by_device.values():
                for other in others:
                    copy(first + other.as_in_context(first.ctx), first)
            self._exchange.reduce({index: first for index, (first, *_) in by_device.items()})
            for first, *others in by_device.values():
                for other in others:
                    copy(first, other)

    def _trained(self) -> dict[int, Any]:
        return {index: each for index, each in enumerate(self._params) if each.grad_req != "null"}

    def _agree_on_stale_gradients(self) -> None:
        parameters = list(self._trained().values())
        if not parameters:
            return
        own = [any(data._fresh_grad for data in each.list_data()) for each in parameters]
        anywhere: NDArray = allreduce(
            mx.nd.array(own, mx.cpu(), "uint8"),
            name=f"{self._exchange.prefix}fresh gradients",
            process_set=self._exchange.process_set,
            op=Max,
        )
        for parameter, is_fresh in zip(parameters, anywhere.asnumpy()):
            for data, gradient in zip(parameter.list_data(), parameter.list_grad()):
                if is_fresh and not data._fresh_grad:
                    gradient[:] = 0  # It is left from an earlier step.
                    data._fresh_grad = True
