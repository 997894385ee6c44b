"""A prepared operation that can run blocking or asynchronously, and helpers for groups."""

from __future__ import annotations

from array import array
from typing import Any, Callable, Iterable, NamedTuple, Sequence

from torch import Tensor

from horovod import _native
from horovod.common.process_sets import ProcessSet, id_of
from horovod.torch.buffers import Buffer, adopt, dense, describe


class Call(NamedTuple):
    """An operation that is ready to start. `finish` converts the library's results to tensors."""

    operation: Any
    buffers: Sequence[Buffer]
    finish: Callable[..., Any]
    scope: str
    name: str | None
    process_set: ProcessSet
    details: tuple[Any, ...] = ()

    def run(self) -> Any:
        """Run the operation, wait, and return its result."""
        return self.finish(*self._launch(None))

    def start(self) -> int:
        """Start the operation, and return a handle for `synchronize`."""
        handle: int = self._launch(self.finish)
        return handle

    def _launch(self, finish: Callable[..., Any] | None) -> Any:
        operation, details = self.operation, self.details
        # Use a barrier, so that an empty group is still matched with the other ranks' calls.
        if not self.buffers:
            operation, details = _native.barrier, ()
        process_set = id_of(self.process_set)
        return operation(tuple(self.buffers), finish, self.scope, self.name, process_set, *details)

    def of_one(self) -> Call:
        """Return the same call, with the single tensor as its result instead of a tuple."""
        finish = self.finish
        return self._replace(finish=lambda *results: finish(*results)[0])


def as_group(tensors: Iterable[Tensor]) -> tuple[Tensor, ...]:
    """Return the tensors of a grouped call."""
    if isinstance(tensors, Tensor):
        raise TypeError("A grouped operation takes a list of tensors, not one tensor")
    return tuple(tensors)


def mark_integers(ctx: Any, outputs: Sequence[Tensor]) -> None:
    """Tell autograd which outputs of a group have no gradient."""
    ctx.is_differentiable = [each.is_floating_point() or each.is_complex() for each in outputs]
    ctx.mark_non_differentiable(
        *(
            each
            for each, differentiable in zip(outputs, ctx.is_differentiable)
            if not differentiable
        )
    )


def map_gradients(
    ctx: Any, gradients: Sequence[Tensor], transform: Callable[[list[Tensor]], Iterable[Tensor]]
) -> list[Tensor | None]:
    """Apply a grouped operation to the gradients of the outputs that are differentiable."""
    results = iter(
        transform(
            [
                each
                for each, differentiable in zip(gradients, ctx.is_differentiable)
                if differentiable
            ]
        )
    )
    return [next(results) if differentiable else None for differentiable in ctx.is_differentiable]


def gather(
    scope: str, name: str | None, tensors: Sequence[Tensor], process_set: ProcessSet
) -> Call:
    """Prepare an allgather, whose result is a tuple."""
    sources = [dense(tensor) for tensor in tensors]
    dtypes = [tensor.dtype for tensor in tensors]
    return Call(
        _native.allgather,
        list(map(describe, sources, sources)),
        lambda *results: tuple(map(adopt, results, dtypes)),
        scope,
        name,
        process_set,
    )


def gather_into(
    scope: str,
    name: str | None,
    sources: Sequence[Tensor],
    outputs: Sequence[Tensor],
    process_set: ProcessSet,
) -> Call:
    """Prepare an allgather into existing dense tensors. Its result is None.

    A source may be this rank's own part of its output. An output of the wrong size ends the job.
    """
    sizes = array("q", [output.numel() * output.element_size() for output in outputs])
    buffers = list(map(describe, sources, outputs))
    return Call(
        _native.allgather_into, buffers, lambda: None, scope, name, process_set, (sizes.tobytes(),)
    )
