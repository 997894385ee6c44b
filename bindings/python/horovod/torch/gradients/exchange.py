"""The operations that reduce the gradients of one optimizer step."""

from __future__ import annotations

import array
import contextlib
import weakref
from typing import Callable, NamedTuple, Sequence

from torch import Tensor

from horovod import _native
from horovod.common.exceptions import HorovodInternalError, PermanentHorovodInternalError
from horovod.common.life_cycle import count_shutdowns
from horovod.common.process_sets import ProcessSet, id_of
from horovod.common.reduce_ops import Average, Max, Sum
from horovod.common.waiting import synchronize, synchronize_all
from horovod.torch.collectives.allreduce import allreduce_async_
from horovod.torch.collectives.sparse import sum_sparse
from horovod.torch.compression import Compressor
from horovod.torch.gradients.entry import Entry
from horovod.torch.gradients.layouts import (
    UNUSED,
    gradient_of,
    in_memory_order,
    layout_of,
    may_be_channels_last,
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


class _Census(NamedTuple):
    handle: int
    entries: Sequence[Entry]
    layouts: array.array[int]


_open_exchanges: weakref.WeakSet[Exchange] = weakref.WeakSet()


class Exchange:
    """Dense gradients may start one by one. `finish` does the rest, the same on every rank."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction = reduction
        self._shutdowns = count_shutdowns()
        self._handles: list[int] = []
        # Each function gives the reduced gradient, once the handles have been synchronized.
        self._results: dict[Entry, Callable[[], Tensor]] = {}
        self._dense_names: set[str] = set()
        # By handle, the gradients that another rank may have sent in another order.
        self._unconfirmed_orders: dict[int, tuple[str, Tensor]] = {}
        self._census: _Census | None = None
        _open_exchanges.add(self)

    def start_if_dense(self, entry: Entry) -> None:
        """Start reducing a gradient, unless its way depends on what the other ranks have."""
        if entry in self._results:
            return
        gradient = gradient_of(entry.parameter)
        if gradient is not None and (not gradient.is_sparse or self._reduction.sparse_as_dense):
            self._start_dense(entry, gradient)

    def start_census(self, by_name: Sequence[Entry]) -> None:
        """Tell the other ranks which gradients this one has, if that has not been done."""
        if self._census is not None or not by_name:
            return
        layouts = array.array("B", [layout_of(each.parameter, each.is_due()) for each in by_name])
        address, count = layouts.buffer_info()
        buffer = layouts, address, address, (count,), _native.DTYPES["uint8"]
        place = "parameters_of_optimizer", by_name[0].name, id_of(self._reduction.process_set)
        handle = _native.allreduce((buffer,), tuple, *place, Max, 1, 1)
        self._census = _Census(handle, by_name, layouts)

    def finish(self, entries: Sequence[Entry], by_name: Sequence[Entry]) -> None:
        """Leave the results in `.grad`. If this is interrupted, it can be called again.

        Both arguments list all parameters of the optimizer.
        """
        if self._shutdowns != count_shutdowns():
            raise HorovodInternalError(
                "Horovod has been shut down since backward, so the gradients were not reduced"
            )
        for entry in entries:
            if entry not in self._results and entry.is_due():
                self.start_if_dense(entry)
        self.start_census(by_name)
        layouts = self._await_census()
        for entry, layout in layouts:
            if layout > UNUSED:
                entry.sparse_dims = sparse_dims_in(layout)
                if not entry.is_due():  # It is trainable on other ranks.
                    entry.parameter.grad = None
                if entry not in self._results:
                    self._start_late(entry)
        self.await_transfers()
        for entry, result in self._results.items():
            _store(entry.parameter, result(), entry.sparse_dims)
        for entry, layout in layouts:
            if layout == UNUSED and entry.parameter.grad is None:
                entry.parameter.grad = zero_gradient(entry.parameter, entry.sparse_dims)

    def await_transfers(self) -> None:
        """Wait until nothing writes to a gradient."""
        self._resend_mismatched()
        synchronize_all(self._handles)

    def close(self) -> None:
        """Free the names for other optimizers."""
        _open_exchanges.discard(self)

    def _await_census(self) -> list[tuple[Entry, int]]:
        if self._census is None:
            return []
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
        return list(zip(self._census.entries, self._census.layouts))

    def _start_late(self, entry: Entry) -> None:
        parameter = entry.parameter
        travels_sparse = entry.sparse_dims > 0 and not self._reduction.sparse_as_dense
        gradient = gradient_of(parameter)
        if gradient is None:
            gradient = zero_gradient(parameter, entry.sparse_dims if travels_sparse else 0)
            parameter.grad = gradient
        if travels_sparse:
            self._start_sparse(entry, gradient)
        else:
            self._start_dense(entry, gradient)

    def _start_dense(self, entry: Entry, gradient: Tensor) -> None:
        compression = self._reduction.compression
        if len(_open_exchanges) > 1:
            self._refuse_if_taken(entry.name)
        compressed, context = compression.compress(
            gradient.to_dense() if gradient.is_sparse else own_gradient(entry.parameter)
        )
        handle = self._start_allreduce(entry.name, in_memory_order(compressed))
        if may_be_channels_last(compressed):
            self._unconfirmed_orders[handle] = entry.name, compressed
        self._results[entry] = lambda: compression.decompress(compressed, context)
        self._dense_names.add(entry.name)

    def _start_allreduce(self, name: str, tensor: Tensor) -> int:
        _, op, factor, _, process_set = self._reduction
        handle = allreduce_async_(tensor, None, name, op, 1 / factor, factor, process_set)
        self._handles.append(handle)
        return handle

    def _resend_mismatched(self) -> None:
        """Send those gradients again in row-major order that the ranks hold in different ones."""
        for handle, (name, tensor) in list(self._unconfirmed_orders.items()):
            try:
                _native.wait(handle)
            except PermanentHorovodInternalError:  # All ranks get it, and nothing was written.
                del self._unconfirmed_orders[handle]
                self._start_allreduce(name, tensor)
                _native.release(handle)
            except HorovodInternalError:
                return  # It is raised when the handle is synchronized.

    def _start_sparse(self, entry: Entry, gradient: Tensor) -> None:
        _, op, _, _, process_set = self._reduction
        if op not in (Average, Sum):
            raise NotImplementedError(
                f"The gradient of '{entry.name}' is sparse, which needs op=hvd.Average or "
                "op=hvd.Sum; for another op, pass sparse_as_dense=True"
            )
        call = sum_sparse(gradient, entry.name, op, process_set)

        def keep(*results: object) -> None:
            nonlocal gradient
            # Coalesced, since GradScaler looks for overflow in the entries and not in their sums.
            gradient = call.finish(*results).coalesce()

        self._handles.append(call._replace(finish=keep).start())
        self._results[entry] = lambda: gradient

    def _refuse_if_taken(self, name: str) -> None:
        # The library would notice only while the other is unfinished, which is a matter of timing.
        for other in _open_exchanges:
            if (
                name in other._dense_names
                and other is not self
                and other._reduction.process_set is self._reduction.process_set
                and other._shutdowns == self._shutdowns
            ):
                raise ValueError(
                    f"The parameter '{name}' has the same name as another tensor, which another "
                    "optimizer is reducing. Tell them apart with "
                    "named_parameters=model.named_parameters(prefix=...)"
                )


def _store(parameter: Tensor, reduced: Tensor, sparse_dims: int) -> None:
    gradient = parameter.grad
    if sparse_dims and not reduced.is_sparse:
        parameter.grad = reduced.to_sparse(sparse_dims)
    elif gradient is None or gradient.is_sparse:
        parameter.grad = reduced
    elif gradient is not reduced:
        gradient.detach().copy_(reduced)
