"""Alltoall: sends each rank its own part of a tensor."""

from __future__ import annotations

from array import array
from typing import Any, Sequence

import torch
from torch import Tensor

from horovod import _native
from horovod.common.process_sets import ProcessSet, global_process_set, place_in
from horovod.torch.buffers import adopt, dense, describe, needs_gradient
from horovod.torch.collectives.call import Call

_INT32_MAX = 2**31 - 1


def alltoall(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Split the rows of `tensor` among the ranks, and return the received rows in rank order.

    In backward, each gradient row is sent back to the rank that sent the row.

    Args:
        tensor: Must have the same type on every rank, and the same shape apart from the first
            dimension.
        splits: How many consecutive rows go to each rank, as a list or an int32 tensor. Rows beyond
            their sum are not sent. None means equal parts.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        process_set: The ranks that take part.

    Returns:
        The received rows. If `splits` is given, a pair of those rows and a tensor with the number
            of rows from each rank.

    Raises:
        ValueError: The splits do not fit the tensor or the set.
        HorovodInternalError: The ranks disagree on the call, or the job has ended.
    """
    if needs_gradient(tensor):
        output, received_splits = _Alltoall.apply(tensor, splits, name, process_set)
    else:
        output, received_splits = _call(tensor, splits, name, process_set).run()
    return output if splits is None else (output, _beside(splits, received_splits))


def alltoall_async(
    tensor: Tensor,
    splits: Sequence[int] | Tensor | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> int:
    """Start an `alltoall` and return its handle.

    `synchronize` returns a pair: the received rows and the received splits.
    """
    call = _call(tensor, splits, name, process_set)

    def finish(*results: object) -> tuple[Tensor, Tensor]:
        output, received_splits = call.finish(*results)
        return output, _beside(splits, received_splits)

    return call._replace(finish=finish).start()


def _beside(splits: object, received_splits: Tensor) -> Tensor:
    """Move the received splits from the CPU to the device of `splits`."""
    if not isinstance(splits, Tensor) or splits.is_cpu:
        return received_splits
    target = splits.new_empty(received_splits.shape, dtype=received_splits.dtype)
    return target.copy_(received_splits, non_blocking=True)


def _call(
    tensor: Tensor, splits: Sequence[int] | Tensor | None, name: str | None, process_set: ProcessSet
) -> Call:
    source, dtype = dense(tensor), tensor.dtype
    _, members = place_in(process_set)

    def finish(rows: Any, counts: Any) -> tuple[Tensor, Tensor]:
        received = array("q", _native.to_bytes(counts)).tolist()
        count_type = torch.int32 if max(received) <= _INT32_MAX else torch.int64
        return adopt(rows, dtype), torch.tensor(received, dtype=count_type, device="cpu")

    details = members, None if splits is None else _pack(splits, members)
    buffers = [describe(source, source)]
    return Call(_native.alltoall, buffers, finish, "alltoall", name, process_set, details)


def _pack(splits: Sequence[int] | Tensor, members: int) -> bytes:
    if isinstance(splits, Tensor):
        if splits.dim() != 1:
            raise ValueError(
                f"alltoall needs a 1D splits tensor, not one of shape {list(splits.shape)}"
            )
        if splits.dtype is not torch.int32:
            raise ValueError(
                f"alltoall needs splits of 32-bit integers, not {splits.dtype}; pass splits.int()"
            )
        splits = splits.tolist()
    try:
        packed = array("q", list(splits))
    except (TypeError, OverflowError) as error:
        raise ValueError(f"The splits of alltoall must be a list of integers: {error}") from None
    if len(packed) != members:
        raise ValueError(
            f"Number of entries in splits is {len(packed)}, but the process set has {members} ranks"
        )
    return packed.tobytes()


class _Alltoall(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, splits: Any, name: str | None, process_set: ProcessSet
    ) -> Any:
        output, received_splits = _call(tensor, splits, name, process_set).run()
        ctx.rows, ctx.received, ctx.process_set = len(tensor), received_splits.tolist(), process_set
        ctx.mark_non_differentiable(received_splits)
        return output, received_splits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        returned, _ = alltoall(gradient, ctx.received, None, ctx.process_set)
        if len(returned) < ctx.rows:
            unsent = returned.new_zeros(ctx.rows - len(returned), *returned.shape[1:])
            returned = torch.cat([returned, unsent])
        return returned, None, None, None
