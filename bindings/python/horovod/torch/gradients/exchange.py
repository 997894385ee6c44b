"""The operations that reduce the gradients of one optimizer step."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Callable, Container, Mapping, MutableMapping, NamedTuple

import torch
from torch import Tensor

from horovod.common.exceptions import HorovodInternalError, PermanentHorovodInternalError
from horovod.common.life_cycle import count_shutdowns
from horovod.common.process_sets import ProcessSet
from horovod.common.reduce_ops import Average, Max, Sum
from horovod.common.waiting import synchronize, synchronize_all
from horovod.torch.collectives.allreduce import allreduce_async_
from horovod.torch.collectives.reduction import Recipe
from horovod.torch.collectives.sparse import sum_sparse
from horovod.torch.compression import Compressor
from horovod.torch.gradients.layouts import (
    FROZEN,
    UNUSED,
    gradient_of,
    layout_of,
    sparse_dims_in,
    zero_gradient,
)
from horovod.torch.gradients.ownership import own_gradient


class Reduction(NamedTuple):
    """What is done to each gradient."""

    compression: Compressor
    op: int
    predivide_factor: float
    sparse_as_dense: bool
    process_set: ProcessSet


class _Transfer(NamedTuple):
    handle: int
    gradient: Callable[[], Tensor]  # Valid once the handle has been synchronized.


class _Census(NamedTuple):
    handle: int
    parameters: list[Tensor]
    layouts: Tensor


_open_exchanges: weakref.WeakSet[Exchange] = weakref.WeakSet()


class Exchange:
    """Dense gradients may start one by one. `finish` does the rest, the same on every rank."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        self._shutdowns = count_shutdowns()
        self._transfers: dict[Tensor, _Transfer] = {}
        self._names_in_flight: set[str] = set()
        self._census: _Census | None = None
        _open_exchanges.add(self)

    def start_if_dense(self, parameter: Tensor, name: str) -> None:
        """Start reducing a gradient, unless its way depends on what the other ranks have."""
        gradient = gradient_of(parameter)
        if gradient is None or parameter in self._transfers:
            return
        if not gradient.is_sparse or self._reduction.sparse_as_dense:
            self._start_dense(parameter, name)

    def start_census(self, names: Mapping[Tensor, str], due: Container[Tensor]) -> None:
        """Tell the other ranks which gradients this one has, if that has not been done."""
        if self._census is not None or not names:
            return
        parameters = sorted(names, key=names.__getitem__)
        own = bytearray(layout_of(parameter, parameter in due) for parameter in parameters)
        layouts = torch.frombuffer(own, dtype=torch.uint8)
        recipe = Recipe(Max, 1, 1, self._reduction.process_set)
        call = recipe.allreduce("parameters_of_optimizer", names[parameters[0]], [layouts], True)
        self._census = _Census(call.start(), parameters, layouts)

    def finish(
        self,
        names: Mapping[Tensor, str],
        due: Container[Tensor],
        sparse_dims: MutableMapping[Tensor, int],
    ) -> None:
        """Leave the results in `.grad`. If this is interrupted, it can be called again.

        Args:
            names: All parameters of the optimizer.
            due: Those that this rank wants reduced.
            sparse_dims: The form of each gradient when last seen, for those that no rank has.
        """
        if self._shutdowns != count_shutdowns():
            raise HorovodInternalError(
                "Horovod has been shut down since backward, so the gradients were not reduced"
            )
        for parameter, name in names.items():
            if parameter in due:
                self.start_if_dense(parameter, name)
        self.start_census(names, due)
        layouts = self._await_census()
        for parameter, layout in layouts.items():
            if layout > UNUSED:
                sparse_dims[parameter] = sparse_dims_in(layout)
                if parameter not in due:  # It is trainable on other ranks.
                    parameter.grad = None
                if parameter not in self._transfers:
                    self._start_late(parameter, names[parameter], sparse_dims[parameter])
        self.await_transfers()
        for parameter, transfer in self._transfers.items():
            _store(parameter, transfer.gradient(), sparse_dims.get(parameter, 0))
        for parameter, layout in layouts.items():
            if layout != FROZEN and parameter.grad is None:
                parameter.grad = zero_gradient(parameter, sparse_dims.get(parameter, 0))

    def await_transfers(self) -> None:
        """Wait until nothing writes to a gradient."""
        synchronize_all([transfer.handle for transfer in self._transfers.values()])

    def close(self) -> None:
        """Free the names for other optimizers."""
        _open_exchanges.discard(self)

    def _await_census(self) -> dict[Tensor, int]:
        if self._census is None:
            return {}
        try:
            synchronize(self._census.handle)
        except HorovodInternalError as error:
            if isinstance(error, PermanentHorovodInternalError) and "Mismatched" in str(error):
                # Not all transfers have a partner, so they cannot be waited for.
                raise PermanentHorovodInternalError(
                    f"Mismatched optimizers: give each rank's the same parameters. {error}"
                ) from None
            with contextlib.suppress(HorovodInternalError):
                self.await_transfers()
            raise
        return dict(zip(self._census.parameters, self._census.layouts.tolist()))

    def _start_late(self, parameter: Tensor, name: str, sparse_dims: int) -> None:
        travels_sparse = sparse_dims > 0 and not self._reduction.sparse_as_dense
        if gradient_of(parameter) is None:
            parameter.grad = zero_gradient(parameter, sparse_dims if travels_sparse else 0)
        if travels_sparse:
            self._start_sparse(parameter, name)
        else:
            self._start_dense(parameter, name)

    def _start_dense(self, parameter: Tensor, name: str) -> None:
        compression, op, factor, _, process_set = self._reduction
        self._claim(name)
        gradient: Any = parameter.grad
        compressed, context = compression.compress(
            gradient.to_dense() if gradient.is_sparse else own_gradient(parameter)
        )
        handle = allreduce_async_(compressed, None, name, op, 1 / factor, factor, process_set)
        self._transfers[parameter] = _Transfer(
            handle, lambda: compression.decompress(compressed, context)
        )

    def _start_sparse(self, parameter: Tensor, name: str) -> None:
        _, op, _, _, process_set = self._reduction
        if op not in (Average, Sum):
            raise NotImplementedError(
                f"The gradient of '{name}' is sparse, which needs op=hvd.Average or op=hvd.Sum; "
                "for another op, pass sparse_as_dense=True"
            )
        gradient: Any = parameter.grad
        call = sum_sparse(gradient, name, op, process_set)

        def keep(*results: object) -> None:
            nonlocal gradient
            # Coalesced, since GradScaler looks for overflow in the entries and not in their sums.
            gradient = call.finish(*results).coalesce()

        self._transfers[parameter] = _Transfer(call._replace(finish=keep).start(), lambda: gradient)

    def _claim(self, name: str) -> None:
        # The library would notice only while the other is unfinished, which is a matter of timing.
        for other in _open_exchanges:
            if (
                name in other._names_in_flight
                and other is not self
                and other._reduction.process_set is self._reduction.process_set
                and other._shutdowns == self._shutdowns
            ):
                raise ValueError(
                    f"The parameter '{name}' has the same name as another tensor, which another "
                    "optimizer is reducing. Tell them apart with "
                    "named_parameters=model.named_parameters(prefix=...)"
                )
        self._names_in_flight.add(name)


def _store(parameter: Tensor, reduced: Tensor, sparse_dims: int) -> None:
    gradient = parameter.grad
    if sparse_dims and not reduced.is_sparse:
        parameter.grad = reduced.to_sparse(sparse_dims)
    elif gradient is None or gradient.is_sparse:
        parameter.grad = reduced
    elif gradient is not reduced:
        gradient.detach().copy_(reduced)
