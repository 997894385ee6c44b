"""Moves pieces of an optimizer's state between ranks."""

from __future__ import annotations

import io
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.objects import allgather_object_in, broadcast_object
from horovod.common.process_sets import ProcessSet
from horovod.common.waiting import synchronize_all
from horovod.torch.collectives.send_recv import recv, send_async
from horovod.torch.sharding.pieces import WHOLE, Piece, Place, copy_to_host, cut, join
from horovod.torch.sharding.shards import SCOPE, Shards


def serialize(pieces: Any) -> memoryview:
    """Return one or more pieces as bytes. Their tensors must be CPU copies, and not views."""
    stream = io.BytesIO()
    torch.save(pieces, stream)
    return stream.getbuffer()


def pack(pieces: Any) -> Tensor:
    """Return the result of `serialize` as a tensor."""
    return torch.frombuffer(serialize(pieces), dtype=torch.uint8)


def unpack(packed: Tensor) -> Any:
    """Undo `pack`. Ranks trust each other, as with `broadcast_object`."""
    buffer = bytearray(len(packed))
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(packed)
    return torch.load(io.BytesIO(buffer), weights_only=False)


def exchange_bytes(
    outgoing: Mapping[int, Tensor], senders: Sequence[int], process_set: ProcessSet
) -> list[Tensor]:
    """Send each of `outgoing` to its rank, and return what `senders` send to this rank."""
    handles = []
    for peer, packed in outgoing.items():
        handles.append(
            send_async(torch.tensor(len(packed), device="cpu"), peer, SCOPE, process_set)
        )
        handles.append(send_async(packed, peer, SCOPE, process_set))
    received = []
    for peer in senders:
        length = int(recv(torch.tensor(0, device="cpu"), peer, SCOPE, process_set))
        target = torch.empty(length, dtype=torch.uint8, device="cpu")
        received.append(recv(target, peer, SCOPE, process_set))
    synchronize_all(handles)
    return received


def allgather_among_members(shards: Shards, value: Any) -> list[Any]:
    """Allgather an object among the members of the optimizer's process set."""
    if shards.current_place() == WHOLE:
        return [value]
    return allgather_object_in(shards.process_set, value, SCOPE)


def check_same_version(shards: Shards) -> None:
    """Raise on all members unless their pieces belong together."""
    shards.check_place()
    first, *rest = allgather_among_members(shards, shards.version)
    for position, version in enumerate(rest, start=1):
        if version != first:
            raise PermanentHorovodInternalError(
                f"The shards of the optimizer do not belong together: the first rank has had "
                f"{first.loads} loads and {first.steps} steps, but number {position} has had "
                f"{version.loads} and {version.steps}. After loading on one rank, call "
                "hvd.broadcast_optimizer_state with that rank as the root"
            )


def consolidate(shards: Shards, root: int) -> Piece | None:
    """Return the whole state on `root`, in host memory."""
    if not shards.process_set.included():
        return None
    members = _members_with(root, shards)
    check_same_version(shards)
    own = copy_to_host(cut(shards.describe(), WHOLE))
    if rank() != root:
        exchange_bytes({root: pack(own)}, [], shards.process_set)
        return None
    return join(
        [
            own if each == root else unpack(*exchange_bytes({}, [each], shards.process_set))
            for each in members
        ]
    )


def broadcast_shards(shards: Shards, root: int) -> None:
    """Send all members the root's options, and their pieces of what the root has just loaded."""
    if not shards.process_set.included():
        return
    members, source, place = _members_with(root, shards), shards.source, shards.current_place()
    version, groups, has_source, identity = broadcast_object(
        (shards.version, shards.copy_groups(), source is not None, source and source.identity),
        root,
        SCOPE,
        shards.process_set,
    )
    has_read_it = identity is not None and source is not None and source.identity == identity
    if not has_source:
        check_same_version(shards)
    if not has_source or all(
        allgather_among_members(shards, has_read_it and shards.place == place)
    ):
        piece = shards.describe()
    elif source is not None and rank() == root:
        # One at a time, since the state may be far larger than one rank's memory.
        for position, peer in enumerate(members):
            if peer != root:
                theirs = copy_to_host(source.read(Place(position, len(members))))
                exchange_bytes({peer: pack(theirs)}, [], shards.process_set)
        piece = source.read(place)
    else:
        piece = unpack(*exchange_bytes({}, [root], shards.process_set))
    shards.adopt({**piece, "groups": groups}, version._replace(was_broadcast=True))


def _members_with(root: int, shards: Shards) -> list[int]:
    members = list(shards.process_set.ranks or [])
    if root not in members:
        raise ValueError(f"{root!r} is none of the ranks that share this optimizer, {members}")
    return members
