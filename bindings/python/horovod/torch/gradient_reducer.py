"""Reduces gradients while backward is still running.

Work goes in rounds, one for each optimizer step. In a round every rank reduces every trainable
parameter exactly once: from a hook, when its gradient is complete, or else when the round is
finished. So ranks may use different parameters, and in any order.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import Counter
from typing import Any, Callable, Mapping, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from horovod.common.exceptions import HorovodInternalError
from horovod.common.life_cycle import count_shutdowns
from horovod.common.waiting import synchronize_all
from horovod.torch.collectives.allreduce import allreduce_async_
from horovod.torch.compression import Compressor


class Reduction(NamedTuple):
    """What is done to each gradient."""

    compression: Compressor
    op: int
    predivide_factor: float


class _InFlight(NamedTuple):
    handle: int
    compressed: Tensor
    context: Any
    shutdowns: int


class GradientReducer:
    """The rounds of one optimizer. Its hooks go away with it."""

    def __init__(self, reduction: Reduction, passes_per_round: int) -> None:
        self.passes_per_round = passes_per_round
        # Whether a round was finished, and no gradient has been computed or consumed since.
        self.is_reduced = False
        self._reduction = reduction
        self._names: dict[Tensor, str] = {}
        self._passes: Counter[Tensor] = Counter()
        self._in_flight: dict[Tensor, _InFlight] = {}
        self._hooks: dict[Tensor, _Hook] = {}
        weakref.finalize(self, _remove_all, self._hooks)

    @property
    def is_reducing(self) -> bool:
        """Whether the library may be writing to some gradient."""
        return bool(self._in_flight)

    def cover(self, names: Mapping[Tensor, str]) -> None:
        """Reduce these parameters from now on, whenever they are trainable."""
        self._names = dict(names)
        for parameter in names:
            if parameter.requires_grad and parameter not in self._hooks:
                self._hooks[parameter] = _Hook(parameter, self._count_pass)

    def restart_count(self, passes_per_round: int) -> None:
        """Start each reduction after this many more backward passes."""
        self.passes_per_round = passes_per_round
        self._passes.clear()

    def finish_round(self) -> None:
        """Start the reductions that backward has not, wait for all, and store them in `.grad`."""
        if self.is_reduced:
            return
        in_flight = self._complete()
        with torch.no_grad():
            for parameter, (_, compressed, context, _) in in_flight.items():
                _store(parameter, self._reduction.compression.decompress(compressed, context))
        self.is_reduced = True

    def discard_round(self) -> None:
        """Begin anew. The gradients hold no meaningful values, but nothing writes to them."""
        if self._in_flight:
            # An operation cannot be withdrawn, and other ranks may have started different ones.
            # If the job has failed, the next operation will say so; this may be the recovery.
            with contextlib.suppress(HorovodInternalError):
                self._complete()
        self._passes.clear()
        self.is_reduced = False

    def _count_pass(self, parameter: Tensor) -> None:
        if parameter not in self._names:
            return
        self.is_reduced = False
        if parameter in self._in_flight:
            raise AssertionError(
                f"The gradient of '{self._names[parameter]}' was computed more than "
                f"backward_passes_per_step times ({self.passes_per_round}) before step(). Raise "
                "backward_passes_per_step, or drop the earlier ones with optimizer.zero_grad()"
            )
        self._passes[parameter] += 1
        if self._passes[parameter] >= self.passes_per_round:
            self._start(parameter)

    def _start(self, parameter: Tensor) -> None:
        name = self._names[parameter]
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if parameter.grad.is_sparse:
            raise NotImplementedError(
                f"The gradient of '{name}' is sparse, which is not supported; "
                "create its layer with sparse=False"
            )
        compression, op, factor = self._reduction
        compressed, context = compression.compress(parameter.grad)
        handle = allreduce_async_(compressed, None, name, op, 1 / factor, factor)
        self._in_flight[parameter] = _InFlight(handle, compressed, context, count_shutdowns())

    def _complete(self) -> dict[Tensor, _InFlight]:
        """Run the round to its end, and return its reductions. An interrupt leaves it open."""
        try:
            self._check_same_job()
            for parameter in self._names:
                is_due = parameter.requires_grad or parameter in self._passes
                if is_due and parameter not in self._in_flight:
                    self._start(parameter)
            self._await_all()
        except HorovodInternalError:
            # The job has ended, or all have been waited for, so this does not take long.
            with contextlib.suppress(HorovodInternalError):
                self._await_all()
            self._close()
            raise
        return self._close()

    def _await_all(self) -> None:
        synchronize_all([reduction.handle for reduction in self._in_flight.values()])

    def _close(self) -> dict[Tensor, _InFlight]:
        in_flight, self._in_flight = self._in_flight, {}
        self._passes.clear()
        return in_flight

    def _check_same_job(self) -> None:
        if any(reduction.shutdowns != count_shutdowns() for reduction in self._in_flight.values()):
            raise HorovodInternalError(
                "Horovod has been shut down since backward, so the gradients were not reduced"
            )


class _Hook:
    """Calls a method each time a parameter's gradient has been accumulated."""

    def __init__(self, parameter: Tensor, method: Callable[[Tensor], None]) -> None:
        # Weakly, or the parameter would keep a discarded optimizer alive and reducing.
        weak_method = weakref.WeakMethod(method)
        weak_parameter = weakref.ref(parameter)

        def call(*_: object) -> None:
            live_method, live_parameter = weak_method(), weak_parameter()
            if live_method is not None and live_parameter is not None:
                live_method(live_parameter)

        self.handle: RemovableHandle
        if hasattr(parameter, "register_post_accumulate_grad_hook"):
            self.handle = parameter.register_post_accumulate_grad_hook(call)
        else:
            # Before PyTorch 2.1 the hook goes on the graph node, which lives only while held.
            with torch.enable_grad():
                view: Any = parameter.view_as(parameter)
            self._accumulator = view.grad_fn.next_functions[0][0]
            self.handle = self._accumulator.register_hook(call)


def _remove_all(hooks: dict[Tensor, _Hook]) -> None:
    for hook in hooks.values():
        hook.handle.remove()


def _store(parameter: Tensor, reduced: Tensor) -> None:
    # The gradient is None if the script has dropped it meanwhile, through the module's zero_grad.
    if parameter.grad is not None and parameter.grad is not reduced:
        parameter.grad.copy_(reduced)
