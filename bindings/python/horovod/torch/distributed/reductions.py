"""The collectives that combine tensors, as calls of the library."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from horovod import _native
from horovod.common.reduce_ops import Average, Max, Min, Product, Sum
from horovod.torch.buffers import dense, describe, write_back, writing_to
from horovod.torch.collectives.launch import Call, gather
from horovod.torch.collectives.sparse import sum_sparse
from horovod.torch.distributed.parts import check_parts, fill, flat, overlap
from horovod.torch.distributed.team import Team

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
    tables = [flat(whole).view(team.size, part.numel()) for whole, part in zip(inputs, outputs)]
    if _name(op) in _BITWISE:
        return _fold(team, outputs, tables, op, team.rank)
    if not team.is_ascending:
        tables = [torch.stack(team.in_set_order(table.unbind())) for table in tables]
    rooms = [dense(output) for output in outputs]
    rooms = [torch.empty_like(r) if overlap(r, table) else r for r, table in zip(rooms, tables)]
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
        fill(output, own_row[: output.numel()])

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
            fill(output, functools.reduce(_BITWISE[_name(op)], operands.unbind())[part])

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
