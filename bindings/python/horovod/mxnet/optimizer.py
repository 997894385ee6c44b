"""`DistributedOptimizer` and `DistributedTrainer`, which average gradients over all ranks."""

from __future__ import annotations

import warnings
from typing import Any, Mapping, NamedTuple

import mxnet as mx

from horovod.common.compression import Compressor, NoneCompressor
from horovod.common.gradient_options import check_predivide_factor, cut_into_groups
from horovod.common.process_sets import ProcessSet, global_process_set, place_in
from horovod.common.reduce_ops import Average, Max, Sum
from horovod.mxnet.arrays import NDArray, copy, handling_arrays
from horovod.mxnet.collectives import allreduce, grouped_allreduce
from horovod.mxnet.compression import Compression

# All other attributes are forwarded to the wrapped optimizer, even those that the base class has.
_OWN_NAMES = ("_optimizer", "_exchange", "_share", "_reduce", "update", "update_multi_precision")


class DistributedOptimizer(mx.optimizer.Optimizer):  # type: ignore[misc]
    """Wraps an optimizer so that it steps with the average of all ranks' gradients.

    Gradients are overwritten with their sums, and the constructor divides `rescale_grad` by the
    number of ranks. All other attributes are forwarded to the wrapped optimizer.

    Args:
        optimizer: The optimizer that computes the updates.
        gradient_predivide_factor: Gradients are divided by this before the sum, and `rescale_grad`
            is multiplied by it.
        num_groups: The number of allreduces for the gradients of one update. 0 means one for each.
        process_set: The ranks that train together.
    """

    def __init__(
        self,
        optimizer: Any,
        gradient_predivide_factor: float = 1.0,
        num_groups: int = 0,
        process_set: ProcessSet = global_process_set,
    ) -> None:
        if isinstance(optimizer, DistributedOptimizer):
            raise ValueError("This optimizer is distributed already")
        if not isinstance(optimizer, mx.optimizer.Optimizer):
            raise TypeError(f"Expected an Optimizer of MXNet, not {type(optimizer).__name__}")
        _check_options(gradient_predivide_factor, num_groups)
        self._optimizer = optimizer
        self._exchange = _Exchange(Sum, 1 / gradient_predivide_factor, 1, num_groups, process_set)
        _, members = place_in(process_set)
        self._share = gradient_predivide_factor / members if self._exchange.has_peers else 1
        optimizer.rescale_grad *= self._share

    def update(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Sum the gradient, or each of a list, over the ranks, and then update."""
        self._reduce(index, grad)
        self._optimizer.update(index, weight, grad, state)

    def update_multi_precision(self, index: Any, weight: Any, grad: Any, state: Any) -> None:
        """Like `update`, but call the wrapped optimizer's `update_multi_precision`."""
        self._reduce(index, grad)
        self._optimizer.update_multi_precision(index, weight, grad, state)

    def _reduce(self, index: Any, grad: Any) -> None:
        is_list = isinstance(index, (list, tuple))
        self._exchange.reduce(dict(zip(index, grad)) if is_list else {index: grad})

    def __getattribute__(self, name: str) -> Any:
        if name in _OWN_NAMES or name.startswith("__"):
            return super().__getattribute__(name)
        return getattr(self._optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN_NAMES:
            super().__setattr__(name, value)
        else:
            setattr(self._optimizer, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def _unwrap(distributed: DistributedOptimizer) -> Any:
    """Return the wrapped optimizer, with its original `rescale_grad`."""
    distributed._optimizer.rescale_grad /= distributed._share
    distributed._share = 1
    return distributed._optimizer


class DistributedTrainer(mx.gluon.Trainer):  # type: ignore[misc]
    """A `gluon.Trainer` whose `step` and `allreduce_grads` average gradients over the ranks.

    Args:
        params: As for `gluon.Trainer`. The ranks match them by position, or by sorted key for a
            dict.
        optimizer: An optimizer or its name. A `DistributedOptimizer` is unwrapped, with a warning.
        optimizer_params: The arguments for an optimizer that is given by name.
        compression: Applied to each gradient before it is reduced.
        gradient_predivide_factor: Gradients are divided by this before the sum, and their average
            is multiplied by it.
        prefix: A prefix for the operations' names. Give each trainer of a job a different one.
        num_groups: The number of allreduces for the gradients. 0 means one for each.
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
        _check_options(gradient_predivide_factor, num_groups)
        if isinstance(optimizer, DistributedOptimizer):
            warnings.warn(
                "DistributedTrainer averages gradients itself, so it has unwrapped the "
                "DistributedOptimizer; pass the plain optimizer",
                stacklevel=2,
            )
            optimizer = _unwrap(optimizer)
        super().__init__(params, optimizer, optimizer_params, kvstore=None)
        factors = 1 / gradient_predivide_factor, gradient_predivide_factor
        self._exchange = _Exchange(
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
                    gradient[:] = 0  # This gradient is stale, from an earlier step.
                    data._fresh_grad = True


class _Exchange(NamedTuple):
    """The reduction of gradients that the optimizer and the trainer share."""

    op: int
    prescale: float
    postscale: float
    num_groups: int
    process_set: ProcessSet
    compression: Compressor = NoneCompressor
    prefix: str = ""

    @property
    def has_peers(self) -> bool:
        """Whether there is anything to exchange. A rank outside the set trains on its own."""
        return place_in(self.process_set)[1] > 1 and bool(self.process_set.included())

    def reduce(self, gradients: Mapping[Any, NDArray]) -> None:
        """Reduce the gradients in place, with priority for the first. Ranks match them by key."""
        keys = list(gradients)
        if not keys or not self.has_peers:
            return
        for position, group in enumerate(cut_into_groups(keys, self.num_groups or len(keys))):
            pairs = [self.compression.compress(gradients[key]) for key in group]
            results = grouped_allreduce(
                [compressed for compressed, _ in pairs],
                name=f"{self.prefix}gradient {group[0]}",
                priority=-position,
                prescale_factor=self.prescale,
                postscale_factor=self.postscale,
                process_set=self.process_set,
                op=self.op,
            )
            with handling_arrays():
                for key, result, (_, context) in zip(group, results, pairs):
                    copy(self.compression.decompress(result, context), gradients[key])


def _check_options(gradient_predivide_factor: float, num_groups: int) -> None:
    """Raise ValueError unless both options are valid."""
    check_predivide_factor(gradient_predivide_factor, Average)
    if not isinstance(num_groups, int) or num_groups < 0:
        raise ValueError(f"num_groups must be 0 or a positive integer, not {num_groups!r}")
