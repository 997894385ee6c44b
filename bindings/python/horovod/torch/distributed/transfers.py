"""The operations that only move tensors, as calls of the library."""

from __future__ import annotations

from array import array
from typing import Any, Sequence

import torch
from torch import Tensor

from horovod import _native
from horovod.torch.buffers import adopt, dense, describe, write_back
from horovod.torch.collectives.launch import Call, gather, gather_into
from horovod.torch.distributed.parts import check_alike, check_parts, fill, flat, overlap
from horovod.torch.distributed.team import Team


def broadcast(team: Team, tensor: Tensor, root: int) -> Call:
    """Overwrite the tensor with the root's."""
    return _in_place(team, _native.broadcast, tensor, root)


def receive(team: Team, tensor: Tensor, peer: int) -> Call:
    """Overwrite the tensor with what the peer has sent."""
    return _in_place(team, _native.recv, tensor, peer)


def send(team: Team, tensor: Tensor, peer: int) -> Call:
    """Send the tensor."""
    source = flat(tensor)
    return team.call(_native.send, [describe(source, source)], lambda: None, job_rank(team, peer))


def allgather(team: Team, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
    """Gather equal parts straight into each output."""
    check_parts("all_gather", outputs, inputs, team.size)
    if not team.is_ascending:
        tables = [each.detach().view(team.size, i.numel()) for each, i in zip(outputs, inputs)]
        return allgather_lists(team, [table.unbind() for table in tables], inputs)
    rooms = [dense(output) for output in outputs]
    # As one row each, so that ranks whose sizes differ get an error, and the job goes on.
    rows = [_apart(team, flat(each), room)[None] for each, room in zip(inputs, rooms)]
    call = gather_into("", None, rows, rooms, team.process_set)
    return call._replace(finish=lambda: list(map(write_back, outputs, rooms)))


def allgather_lists(
    team: Team, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]
) -> Call:
    """Gather each input into a list of tensors, whose sizes may differ."""
    lists = [team.in_set_order(each) for each in outputs]
    for parts, own in zip(outputs, inputs):
        check_alike("all_gather", parts)
        check_parts("all_gather", [parts[team.rank]], [own], 1)
    call = gather("", None, [flat(each) for each in inputs], team.process_set)

    def finish(*results: object) -> None:
        for parts, values in zip(lists, call.finish(*results)):
            sizes = [part.numel() for part in parts]
            if sum(sizes) != len(values):
                raise ValueError(
                    f"all_gather brought {len(values)} elements, but its outputs hold {sizes}"
                )
            for part, piece in zip(parts, values.split(sizes)):
                fill(part, piece)

    return call._replace(finish=finish)


def exchange(team: Team, name: str, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Call:
    """Send each rank its input, and fill each output with what that rank has sent."""
    check_alike(name, [*outputs, *inputs])
    outputs, inputs = team.in_set_order(outputs), team.in_set_order(inputs)
    source = torch.cat([flat(each) for each in inputs])
    sizes = [each.numel() for each in outputs]

    def finish(values: Any, counts: Any) -> None:
        received = array("q", _native.to_bytes(counts)).tolist()
        pieces = adopt(values, source.dtype)
        if received != sizes:
            raise ValueError(f"{name} brought {received} elements, but its outputs hold {sizes}")
        for output, piece in zip(outputs, pieces.split(sizes)):
            fill(output, piece)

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
    elements = flat(room)
    buffers = [describe(elements, elements)]
    return team.call(operation, buffers, lambda: write_back(tensor, room), job_rank(team, rank))


def _apart(team: Team, source: Tensor, room: Tensor) -> Tensor:
    """The library allows a source within its output only as this rank's own part."""
    is_own_part = source.data_ptr() == room.data_ptr() + team.rank * source.nbytes
    return source.clone() if not is_own_part and overlap(source, room) else source
