"""The collectives that combine tensors, as calls of the library.

The operations that only move tensors, as calls of the library.

torch.distributed counts elements where the library counts rows, so tensors travel flat.
"""

from __future__ import annotations

import functools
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
from horovod.torch.distributed.communicator import Team

# PyTorch searches for an operation's name each time that it is asked.
_NAMES = {kind.value: name for name, kind in ReduceOp.RedOpType.__members__.items()}
_OPS = {
    "SUM": Sum,
    "PREMUL_SUM": Sum,
    "AVG": Average,
    "MIN": Min,
    "MAX": Max,
    "PRODUCT": Product,
}
# The library has none of these, so the operands are gathered.
_BITWISE = {
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def allreduce(team: Team, tensors: Sequence[Tensor], op: Any) -> Call:
    """Combine each tensor in place."""
    if any(tensor.is_sparse for tensor in tensors):
        return _allreduce_sparse(team, tensors, op)
    if _name(op) in _BITWISE:
        return _fold(team, tensors, tensors, op, slice(None))
    rooms = [dense(tensor) for tensor in tensors]
    buffers = list(map(describe, rooms, rooms))
    return team.call(
        _native.allreduce, buffers, lambda: list(map(write_back, tensors, rooms)), *_recipe(op)
    )


def reduce(team: Team, tensor: Tensor, op: Any, root: int) -> Call:
    """Combine in place on the root, and leave the tensors of the others as they are."""
    return allreduce(team, [tensor if team.rank == root else tensor.detach().clone()], op)


def reduce_scatter(
    team: Team, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any
) -> Call:
    """Combine each input, and leave every rank an equal part of it."""
    check_parts("reduce_scatter", inputs, outputs, team.size)
    tables = [_flat(whole).view(team.size, part.numel()) for whole, part in zip(inputs, outputs)]
    if _name(op) in _BITWISE:
        return _fold(team, outputs, tables, op, team.rank)
    if not team.is_ascending:
        tables = [torch.stack(team.in_set_order(table.unbind())) for table in tables]
    rooms = [dense(output) for output in outputs]
    rooms = [torch.empty_like(r) if _overlap(r, table) else r for r, table in zip(rooms, tables)]
    buffers = list(map(describe, tables, rooms))
    return team.call(
        _native.reducescatter, buffers, lambda: list(map(write_back, outputs, rooms)), *_recipe(op)
    )


def reduce_scatter_list(team: Team, output: Tensor, inputs: Sequence[Tensor], op: Any) -> Call:
    """Combine the inputs, whose sizes may differ, and leave each rank the one of its number."""
    team.in_set_order(inputs)
    check_parts("reduce_scatter", [inputs[team.rank]], [output], 1)
    table = output.new_zeros(team.size, max(each.numel() for each in inputs))
    for row, each in zip(table, inputs):
        row[: each.numel()].copy_(each.detach().reshape(-1))
    own_row = table.new_empty(table.shape[1])
    call = reduce_scatter(team, [own_row], [table], op)

    def finish(*results: object) -> None:
        call.finish(*results)
        _fill(output, own_row[: output.numel()])

    return call._replace(finish=finish)


def _name(op: Any) -> str:
    return _NAMES[op.op.value]


def _recipe(op: Any) -> tuple[int, float, float]:
    name = _name(op)
    if name not in _OPS:
        raise NotImplementedError(f"The backend 'hvd' has no ReduceOp.{name}")
    return _OPS[name], float(op.factor) if name == "PREMUL_SUM" else 1.0, 1.0


def _fold(
    team: Team, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any, part: int | slice
) -> Call:
    for each in inputs:
        if each.is_floating_point() or each.is_complex():
            raise TypeError(f"ReduceOp.{_name(op)} takes integers or bools, not {each.dtype}")
    call = gather("", None, [torch.atleast_1d(each)[None] for each in inputs], team.process_set)

    def finish(*results: object) -> None:
        for output, operands in zip(outputs, call.finish(*results)):
            _fill(output, functools.reduce(_BITWISE[_name(op)], operands.unbind())[part])

    return call._replace(finish=finish)


def _allreduce_sparse(team: Team, tensors: Sequence[Tensor], op: Any) -> Call:
    if len(tensors) != 1 or _name(op) not in ("SUM", "AVG"):
        raise NotImplementedError(
            "The backend 'hvd' reduces sparse tensors only one at a time, with SUM or AVG"
        )
    call = sum_sparse(tensors[0], None, _OPS[_name(op)], team.process_set)

    def finish(*results: object) -> None:
        with writing_to(tensors[0]):
            tensors[0].copy_(call.finish(*results).coalesce())

    return call._replace(finish=finish)


def broadcast(team: Team, tensor: Tensor, root: int) -> Call:
    """Overwrite the tensor with the root's."""
    return _in_place(team, _native.broadcast, tensor, root)


def receive(team: Team, tensor: Tensor, peer: int) -> Call:
    """Overwrite the tensor with what the peer has sent."""
    return _in_place(team, _native.recv, tensor, peer)


def send(team: Team, tensor: Tensor, peer: int) -> Call:
    """Send the tensor."""
    source = _flat(tensor)
    return team.call(_native.send, [describe(source, source)], lambda: None, job_rank(team, peer))


def allgather(team: Team, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
    """Gather equal parts straight into each output."""
    check_parts("all_gather", outputs, inputs, team.size)
    if not team.is_ascending:
        tables = [each.detach().view(team.size, i.numel()) for each, i in zip(outputs, inputs)]
        return allgather_lists(team, [table.unbind() for table in tables], inputs)
    rooms = [dense(output) for output in outputs]
    # As one row each, so that ranks whose sizes differ get an error, and the job goes on.
    rows = [_apart(team, _flat(each), room)[None] for each, room in zip(inputs, rooms)]
    call = gather_into("", None, rows, rooms, team.process_set)
    return call._replace(finish=lambda: list(map(write_back, outputs, rooms)))


def allgather_lists(
    team: Team, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Call:
    """Gather each input into a list of tensors, whose sizes may differ."""
    lists = [team.in_set_order(each) for each in outputs]
    for parts, own in zip(outputs, inputs):
        _check_alike("all_gather", parts)
        check_parts("all_gather", [parts[team.rank]], [own], 1)
    call = gather("", None, [_flat(each) for each in inputs], team.process_set)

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


def exchange(team: Team, name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
    """Send each rank its input, and fill each output with what that rank has sent."""
    _check_alike(name, [*outputs, *inputs])
    outputs, inputs = team.in_set_order(outputs), team.in_set_order(inputs)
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
    return team.call(_native.alltoall, [describe(source, source)], finish, team.size, splits)


def only_at(team: Team, root: int, tensor: Tensor) -> list[Tensor]:
    """Return the list for an `exchange` that has nothing for any rank but the root."""
    job_rank(team, root)
    return [tensor if rank == root else tensor.new_empty(0) for rank in range(team.size)]


def split_rows(team: Team, name: str, tensor: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
    """Return views with so many rows, or with equal numbers if none are given."""
    if tensor.dim() == 0 or (sum(rows) != len(tensor) if rows else len(tensor) % team.size):
        raise ValueError(
            f"{name} cannot split a tensor of shape {list(tensor.shape)} into "
            + (f"{list(rows)} rows" if rows else f"{team.size} equal parts")
        )
    parts: Sequence[Tensor] = tensor.detach().split(rows or [len(tensor) // team.size] * team.size)
    return parts


def job_rank(team: Team, rank: int) -> int:
    """Translate a rank of the group."""
    if not 0 <= rank < team.size:
        raise ValueError(f"A group of {team.size} has no rank {rank}")
    return team.ranks[rank]


def _in_place(team: Team, operation: Any, tensor: Tensor, rank: int) -> Call:
    room = dense(tensor)
    elements = _flat(room)
    buffers = [describe(elements, elements)]
    return team.call(operation, buffers, lambda: write_back(tensor, room), job_rank(team, rank))


def _apart(team: Team, source: Tensor, room: Tensor) -> Tensor:
    """The library allows a source within its output only as this rank's own part."""
    is_own_part = source.data_ptr() == room.data_ptr() + team.rank * source.nbytes
    return source.clone() if not is_own_part and _overlap(source, room) else source


def _flat(tensor: Tensor) -> Tensor:
    """Return the elements in one dimension, in memory that the library can read."""
    return dense(tensor).detach().view(-1)


def _fill(output: Tensor, values: Tensor) -> None:
    """Copy as many values as `output` has, unseen by autograd."""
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
    """Raise unless each whole has room for just `count` of its part."""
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
