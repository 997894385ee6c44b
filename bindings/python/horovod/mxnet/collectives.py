"""The operations that go to MXNet's engine, and return their arrays at once.

A failure raises MXNetError where the result, or anything computed from it, is read.
"""

from __future__ import annotations

from typing import Iterable

from horovod.common.process_sets import ProcessSet, global_process_set, place_in
from horovod.common.reduce_ops import Adasum, Average, check_adasum, choose_op
from horovod.common.shares import share_of
from horovod.mxnet.arrays import Buffer, NDArray, as_group, copy, handling_arrays
from horovod.mxnet.engine import Call, Kind


def allreduce(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> NDArray:
    """Return the tensors of all ranks, combined element by element.

    Args:
        tensor: Has the same shape and type on every rank.
        average: Deprecated. True is `op=Average`, and False is `op=Sum`.
        name: Matches the call with those of other ranks. Unnamed calls match by their order.
        priority: Of operations that are ready together, the engine starts the higher first.
        prescale_factor: Multiplies each input.
        postscale_factor: Multiplies the result.
        process_set: The ranks that take part.
        op: `Average`, which is the default, `Sum`, `Min`, `Max`, `Product` or `Adasum`.
    """
    how = choose_op(op, average), prescale_factor, postscale_factor
    return _run(Call(Kind.ALLREDUCE, "allreduce", name, priority, process_set, *how), [tensor])[0]


def allreduce_(
    tensor: NDArray,
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> NDArray:
    """Overwrite `tensor` with its `allreduce`, and return it."""
    how = choose_op(op, average), prescale_factor, postscale_factor
    call = Call(Kind.ALLREDUCE, "allreduce", name, priority, process_set, *how)
    return _run(call, [tensor], in_place=True)[0]


def grouped_allreduce(
    tensors: Iterable[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[NDArray]:
    """Return a list with the `allreduce` of each tensor, from one operation."""
    how = choose_op(op, average), prescale_factor, postscale_factor
    return _run(
        Call(Kind.ALLREDUCE, "grouped_allreduce", name, priority, process_set, *how), tensors
    )


def grouped_allreduce_(
    tensors: Iterable[NDArray],
    average: bool | None = None,
    name: str | None = None,
    priority: int = 0,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
    op: int | None = None,
) -> list[NDArray]:
    """Overwrite the tensors with their `grouped_allreduce`, and return a list of them."""
    how = choose_op(op, average), prescale_factor, postscale_factor
    call = Call(Kind.ALLREDUCE, "grouped_allreduce", name, priority, process_set, *how)
    return _run(call, tensors, in_place=True)


def broadcast(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Return the tensor of `root_rank`, which is a rank of the job. Shapes and types must agree."""
    call = Call(Kind.BROADCAST, "broadcast", name, priority, process_set, root=root_rank)
    return _run(call, [tensor])[0]


def broadcast_(
    tensor: NDArray,
    root_rank: int,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
) -> NDArray:
    """Overwrite `tensor` with its `broadcast`, and return it."""
    call = Call(Kind.BROADCAST, "broadcast", name, priority, process_set, root=root_rank)
    return _run(call, [tensor], in_place=True)[0]


def reducescatter(
    tensor: NDArray,
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> NDArray:
    """Return this rank's rows of what `allreduce` would give, with `Average` or `Sum`.

    Of d rows and n members, member r gets `d // n` consecutive ones, and one more if `r < d % n`.

    Raises:
        ValueError: The tensor is a scalar.
    """
    how = op, prescale_factor, postscale_factor
    call = Call(Kind.REDUCESCATTER, "reducescatter", name, priority, process_set, *how)
    return _run(call, [tensor])[0]


def grouped_reducescatter(
    tensors: Iterable[NDArray],
    op: int = Average,
    name: str | None = None,
    priority: int = 0,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[NDArray]:
    """Return a list with the `reducescatter` of each tensor, from one operation."""
    how = op, prescale_factor, postscale_factor
    call = Call(Kind.REDUCESCATTER, "grouped_reducescatter", name, priority, process_set, *how)
    return _run(call, tensors)


def _run(call: Call, tensors: Iterable[NDArray], in_place: bool = False) -> list[NDArray]:
    group = as_group(tensors)
    if call.kind is Kind.ALLREDUCE and call.op == Adasum:
        check_adasum(call.process_set, is_on_gpu=False)
    with handling_arrays():
        inputs = outputs = list(map(Buffer.copy_of, group))
        if call.kind is Kind.REDUCESCATTER:
            outputs = [_new_share(each, call.process_set) for each in group]
        call.push(inputs, outputs)
        if in_place:
            return [copy(output.array, each) for output, each in zip(outputs, group)]
        return list(map(Buffer.present, outputs, group))


def _new_share(tensor: NDArray, process_set: ProcessSet) -> Buffer:
    if not tensor.shape:
        raise ValueError("reducescatter does not support scalar inputs; pass tensor.reshape(1)")
    rows = share_of(tensor.shape[0], *place_in(process_set))
    return Buffer(tensor, (len(rows), *tensor.shape[1:]))
