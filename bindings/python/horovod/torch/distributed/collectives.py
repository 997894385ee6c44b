"""Translates the operations of torch.distributed into calls of the library.

torch.distributed counts elements where the library counts rows, so tensors are sent flattened.
"""

from __future__ import annotations

import functools
import sys
from array import array
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from horovod import _native
from horovod.common.reduce_ops import Average, Max, Min, Product, Sum
from horovod.torch.buffers import adopt, dense, describe, overwrite, write_back, writing_to
from horovod.torch.collectives.call import Call, gather, gather_into
from horovod.torch.collectives.sparse import sum_sparse
from horovod.torch.distributed.communicator import Communicator

# Cached, because PyTorch's own lookup of an operation's name is a linear search.
_NAMES = {kind.value: name for name, kind in ReduceOp.RedOpType.__members__.items()}
_OPS = {
    "SUM": Sum,
    "PREMUL_SUM": Sum,
    "AVG": Average,
    "MIN": Min,
    "MAX": Max,
    "PRODUCT": Product,
}
# The library has no bitwise reductions, so the operands are gathered and combined locally.
_BITWISE = {
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def allreduce(comm: Communicator, tensors: Sequence[Tensor], op: Any) -> Call:
    """Reduce each tensor in place."""
    if any(tensor.is_sparse for tensor in tensors):
        return _allreduce_sparse(comm, tensors, op)
    if _name(op) in _BITWISE:
        return _fold(comm, tensors, tensors, op, slice(None))
    targets = [dense(tensor) for tensor in tensors]
    buffers = list(map(describe, targets, targets))
    return comm.call(
        _native.allreduce,
        buffers,
        lambda: list(map(write_back, tensors, targets)),
        *_reduce_spec(op),
    )


def reduce(comm: Communicator, tensor: Tensor, op: Any, root: int) -> Call:
    """Reduce in place on the root, and leave the other ranks' tensors unchanged."""
    return allreduce(comm, [tensor if comm.rank == root else tensor.detach().clone()], op)


def reduce_scatter(
    comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any
) -> Call:
    """Reduce each input, and give every rank an equal part of it."""
    check_parts("reduce_scatter", inputs, outputs, comm.size)
    tables = [_flat(whole).view(comm.size, part.numel()) for whole, part in zip(inputs, outputs)]
    if _name(op) in _BITWISE:
        return _fold(comm, outputs, tables, op, comm.rank)
    if not comm.is_ascending:
        tables = [torch.stack(comm.in_set_order(table.unbind())) for table in tables]
    targets = [dense(output) for output in outputs]
    targets = [
        torch.empty_like(r) if _overlap(r, table) else r for r, table in zip(targets, tables)
    ]
    buffers = list(map(describe, tables, targets))
    return comm.call(
        _native.reducescatter,
        buffers,
        lambda: list(map(write_back, outputs, targets)),
        *_reduce_spec(op),
    )


def reduce_scatter_list(
    comm: Communicator, output: Tensor, inputs: Sequence[Tensor], op: Any
) -> Call:
    """Reduce the inputs, whose sizes may differ, and give rank i the result for input i."""
    comm.in_set_order(inputs)
    check_parts("reduce_scatter", [inputs[comm.rank]], [output], 1)
    table = output.new_zeros(comm.size, max(each.numel() for each in inputs))
    for row, each in zip(table, inputs):
        row[: each.numel()].copy_(each.detach().reshape(-1))
    own_row = table.new_empty(table.shape[1])
    call = reduce_scatter(comm, [own_row], [table], op)

    def finish(*results: object) -> None:
        call.finish(*results)
        _fill(output, own_row[: output.numel()])

    return call._replace(finish=finish)


def _name(op: Any) -> str:
    return _NAMES[op.op.value]


def _reduce_spec(op: Any) -> tuple[int, float, float]:
    name = _name(op)
    if name not in _OPS:
        raise NotImplementedError(f"The backend 'hvd' has no ReduceOp.{name}")
    return _OPS[name], float(op.__getstate__()[1]) if name == "PREMUL_SUM" else 1.0, 1.0


def _fold(
    comm: Communicator,
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    op: Any,
    part: int | slice,
) -> Call:
    for each in inputs:
        if each.is_floating_point() or each.is_complex():
            raise TypeError(f"ReduceOp.{_name(op)} takes integers or bools, not {each.dtype}")
    call = gather("", None, [torch.atleast_1d(each)[None] for each in inputs], comm.process_set)

    def finish(*results: object) -> None:
        for output, operands in zip(outputs, call.finish(*results)):
            _fill(output, functools.reduce(_BITWISE[_name(op)], operands.unbind())[part])

    return call._replace(finish=finish)


def _allreduce_sparse(comm: Communicator, tensors: Sequence[Tensor], op: Any) -> Call:
    if len(tensors) != 1 or _name(op) not in ("SUM", "AVG"):
        raise NotImplementedError(
            "The backend 'hvd' reduces sparse tensors only one at a time, with SUM or AVG"
        )
    call = sum_sparse(tensors[0], None, _OPS[_name(op)], comm.process_set)

    def finish(*results: object) -> None:
        with writing_to(tensors[0]):
            tensors[0].copy_(call.finish(*results).coalesce())

    return call._replace(finish=finish)


def broadcast(comm: Communicator, tensor: Tensor, root: int) -> Call:
    """Overwrite the tensor with the root's."""
    return _in_place(comm, _native.broadcast, tensor, job_rank(comm, root))


def barrier(comm: Communicator) -> Call:
    """Wait for every rank."""
    return comm.call(_native.barrier, [], lambda: None)


def receive(comm: Communicator, tensor: Tensor, peer: int | None) -> Call:
    """Overwrite the tensor with what the peer has sent, or any rank. The result is the sender."""
    if peer is None:
        call = _in_place(comm, _native.recv_any, tensor)
    else:
        call = _in_place(comm, _native.recv, tensor, job_rank(comm, peer))

    def finish(sender: Any = None) -> int:
        call.finish()
        if peer is None:
            return comm.ranks.index(int.from_bytes(_native.to_bytes(sender), sys.byteorder))
        return peer

    return call._replace(finish=finish)


def send(comm: Communicator, tensor: Tensor, peer: int) -> Call:
    """Send the tensor."""
    source = _flat(tensor)
    return comm.call(_native.send, [describe(source, source)], lambda: None, job_rank(comm, peer))


def allgather(comm: Communicator, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
    """Gather equal parts straight into each output."""
    check_parts("all_gather", outputs, inputs, comm.size)
    if not comm.is_ascending:
        tables = [each.detach().view(comm.size, i.numel()) for each, i in zip(outputs, inputs)]
        return allgather_lists(comm, [table.unbind() for table in tables], inputs)
    targets = [dense(output) for output in outputs]
    # Send each as one row, so that differing sizes give an error that does not end the job.
    rows = [_apart(comm, _flat(each), target)[None] for each, target in zip(inputs, targets)]
    call = gather_into("", None, rows, targets, comm.process_set)
    return call._replace(finish=lambda: list(map(write_back, outputs, targets)))


def allgather_lists(
    comm: Communicator, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Call:
    """Gather each input into a list of tensors, whose sizes may differ."""
    lists = [comm.in_set_order(each) for each in outputs]
    for parts, own in zip(outputs, inputs):
        _check_alike("all_gather", parts)
        check_parts("all_gather", [parts[comm.rank]], [own], 1)
    call = gather("", None, [_flat(each) for each in inputs], comm.process_set)

    def finish(*results: object) -> None:
        for parts, values in zip(lists, call.finish(*results)):
            sizes = [part.numel() for part in parts]
            if sum(sizes) != len(values):
                raise ValueError(
                    f"all_gather brought {len(values)} elements, but its outputs hold {sizes}"
                )
            for part, piece in zip(parts, values.split(sizes)):
                _fill(part, piece)

    return call._replace(finish=finish)


def exchange(
    comm: Communicator, name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Call:
    """Send `inputs[i]` to rank i, and receive `outputs[i]` from rank i."""
    _check_alike(name, [*outputs, *inputs])
    outputs, inputs = comm.in_set_order(outputs), comm.in_set_order(inputs)
    source = torch.cat([_flat(each) for each in inputs])
    sizes = [each.numel() for each in outputs]

    def finish(values: Any, counts: Any) -> None:
        received = array("q", _native.to_bytes(counts)).tolist()
        pieces = adopt(values, source.dtype)
        if received != sizes:
            raise ValueError(f"{name} brought {received} elements, but its outputs hold {sizes}")
        for output, piece in zip(outputs, pieces.split(sizes)):
            _fill(output, piece)

    splits = array("q", [each.numel() for each in inputs]).tobytes()
    return comm.call(_native.alltoall, [describe(source, source)], finish, comm.size, splits)


def only_at(comm: Communicator, root: int, tensor: Tensor) -> list[Tensor]:
    """Return a list for `exchange` with `tensor` for the root, and empty tensors for the others."""
    job_rank(comm, root)
    return [tensor if rank == root else tensor.new_empty(0) for rank in range(comm.size)]


def split_rows(
    comm: Communicator, name: str, tensor: Tensor, rows: Sequence[int]
) -> Sequence[Tensor]:
    """Return views with the given numbers of rows, or equal parts if `rows` is empty."""
    if tensor.dim() == 0 or (sum(rows) != len(tensor) if rows else len(tensor) % comm.size):
        raise ValueError(
            f"{name} cannot split a tensor of shape {list(tensor.shape)} into "
            + (f"{list(rows)} rows" if rows else f"{comm.size} equal parts")
        )
    parts: Sequence[Tensor] = tensor.detach().split(rows or [len(tensor) // comm.size] * comm.size)
    return parts


def job_rank(comm: Communicator, rank: int) -> int:
    """Translate a rank in the group to a rank in the job."""
    if not 0 <= rank < comm.size:
        raise ValueError(f"A group of {comm.size} has no rank {rank}")
    return comm.ranks[rank]


def _in_place(comm: Communicator, operation: Any, tensor: Tensor, *details: int) -> Call:
    target = dense(tensor)
    elements = _flat(target)
    buffers = [describe(elements, elements)]
    return comm.call(operation, buffers, lambda: write_back(tensor, target), *details)


def _apart(comm: Communicator, source: Tensor, target: Tensor) -> Tensor:
    """Copy a source that overlaps its output, unless it is exactly this rank's part of it."""
    is_own_part = source.data_ptr() == target.data_ptr() + comm.rank * source.nbytes
    return source.clone() if not is_own_part and _overlap(source, target) else source


def _flat(tensor: Tensor) -> Tensor:
    """Return the elements in one dimension, in memory that the library can read."""
    return dense(tensor).detach().view(-1)


def _fill(output: Tensor, values: Tensor) -> None:
    """Copy `values` into `output`, without autograd noticing."""
    overwrite(output, values.view(output.shape))


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether two dense tensors share memory."""
    return (
        first.data_ptr() < second.data_ptr() + second.nbytes
        and second.data_ptr() < first.data_ptr() + first.nbytes
    )


def check_parts(
    operation: str, wholes: Sequence[Tensor], parts: Sequence[Tensor], count: int
) -> None:
    """Raise unless each of `wholes` has exactly `count` times the elements of its part."""
    if len(wholes) != len(parts):
        raise ValueError(f"{operation} needs as many outputs as inputs")
    for whole, part in zip(wholes, parts):
        _check_alike(operation, [whole, part])
        if whole.numel() != count * part.numel():
            raise ValueError(
                f"{operation} needs a tensor of {count} x {part.numel()} elements, "
                f"not one of shape {list(whole.shape)}"
            )


def _check_alike(operation: str, tensors: Sequence[Tensor]) -> None:
    """Raise unless all have one type and one device."""
    kinds = {f"{each.dtype} on {each.device}" for each in tensors}
    if len(kinds) > 1:
        raise ValueError(f"{operation} cannot mix {' and '.join(sorted(kinds))}")
