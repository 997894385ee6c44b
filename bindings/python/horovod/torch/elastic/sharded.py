"""Keeps a ShardedOptimizer's state complete while ranks join and leave.

Before each snapshot, every rank sends a backup of its piece of the state to another host. A sync
reshards the state of rank 0's snapshot, from whichever ranks hold its pieces.
"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple, Sequence

from torch import Tensor

from horovod.common.agreement import on_any_rank
from horovod.common.durable import File, Writer
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.gpus import confirm_gpu_results
from horovod.common.layout import local_rank, rank, size
from horovod.common.life_cycle import is_elastic
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.process_sets import global_process_set
from horovod.torch.elastic.handler import StateHandler
from horovod.torch.sharding.checkpoint import source_of, write_piece
from horovod.torch.sharding.pieces import Piece, Place, copy_to_host, cut, join, sources
from horovod.torch.sharding.shards import Shards, Source, Version
from horovod.torch.sharding.transfer import broadcast_shards, exchange_bytes, pack, unpack
from horovod.torch.state_transfer import References


class _Key(NamedTuple):
    """Identifies a version of the state, and the number of pieces that it is sharded into."""

    version: Version
    size: int


class _Snapshot(NamedTuple):
    key: _Key
    position: int
    groups: list[dict[str, Any]]
    source: Source | None


class ShardedOptimizerHandler(StateHandler):
    """`save` and `restore` are local, as in any handler. Call `replicate` before `save`."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._held: dict[_Key, dict[int, Tensor]] = {}
        self._just_replicated: _Key | None = None
        self._snapshot: _Snapshot

    def replicate(self, is_settled: bool, to_every_host: bool = False) -> None:
        """Send backups of every rank's current piece to other ranks, and wait until they arrive.

        Args:
            is_settled: No sync is under way, so all ranks have the same snapshot.
            to_every_host: Send all pieces to each host, since it is unknown which hosts will stay.
        """
        if not is_elastic():
            return
        confirm_gpu_results()
        location, version = (os.environ.get("HOROVOD_HOSTNAME"), local_rank()), self._shards.version
        # This is also a barrier: after it, no rank can still roll back to an older snapshot.
        locations, versions = zip(*allgather_object((location, version), "locations"))
        if version.was_broadcast and set(versions) == {version}:
            # All ranks have loaded their pieces. Forget the checkpoint, which may be deleted before
            # a recovery.
            self._shards.source = None
        if is_settled:
            self._forget_all_but_snapshot()
        key, own = self._hold_own_piece()
        holders = choose_holders(locations, self.value.elastic_copies, to_every_host)
        senders = [sender for sender, theirs in enumerate(holders) if rank() in theirs]
        copies = exchange_bytes(dict.fromkeys(holders[rank()], own), senders, global_process_set)
        self._held[key].update(zip(senders, copies))
        on_any_rank("pieces have arrived", True)
        self._just_replicated = key

    def save(self) -> None:
        """Save this rank's piece, beside the backups that it holds for other ranks."""
        shards = self._shards
        key = _Key(shards.version, shards.place.size)
        if key != self._just_replicated:
            self._hold_own_piece()
        self._just_replicated = None
        self._snapshot = _Snapshot(key, shards.place.position, shards.copy_groups(), shards.source)
        if not is_elastic():
            self._forget_all_but_snapshot()

    def set_value(self, value: Any) -> None:
        """Handle another ShardedOptimizer from now on. It has no backups until the next commit."""
        self._held = {}
        self._just_replicated = None
        super().set_value(value)

    def restore(self) -> None:
        """Roll back to this rank's piece of the snapshot. A later sync reshards the state."""
        key, position, groups, source = self._snapshot
        piece: Piece = unpack(self._held[key][position])
        # Drop groups that are newer than the snapshot. The script will add them again.
        del self._shards.groups[len(groups) :]
        self._shards.adopt({**piece, "groups": groups}, key.version)
        self._shards.source = source
        self._just_replicated = None

    def sync(self) -> None:
        """Give each rank its piece of the state that rank 0 has just saved."""
        own = self._snapshot
        key, groups, has_source = broadcast_object((own.key, own.groups, own.source is not None))
        if has_source or not is_elastic():
            broadcast_shards(self._shards, min(self._shards.process_set.ranks or [0]))
        else:
            self._shards.adopt({**self._reshard(key), "groups": groups}, key.version)

    def export_piece(self, number: int) -> dict[str, Writer]:
        """Return the file of this rank's piece of the snapshot. `number` names the optimizer."""
        if self._shards.process_set.ranks != global_process_set.ranks:
            raise ValueError(
                "With --resume-dir, a ShardedOptimizer must use the global process set"
            )
        key, position, groups, _ = self._snapshot
        packed = self._held[key][position]

        def write(stream: Any) -> None:
            piece: Piece = unpack(packed)
            write_piece({**piece, "groups": groups}, stream)

        return {f"shard-{number}-{position}-of-{key.size}.pt": write}

    def import_pieces(self, number: int, folder: Path, files: Sequence[File]) -> None:
        """Load this rank's piece from the files that all former ranks have exported."""
        own = [each for each in files if each.name.startswith(f"shard-{number}-")]
        self._shards.load(source_of(folder, own, self._shards.describe()["shapes"]))

    def _export(self, references: References) -> dict[str, Any]:
        return {}

    def _import(self, attributes: dict[str, Any]) -> None:
        """Do nothing, since every rank calls `import_pieces`."""

    @property
    def _shards(self) -> Shards:
        shards: Shards = self.value._shards
        return shards

    def _hold_own_piece(self) -> tuple[_Key, Tensor]:
        shards = self._shards
        key, packed = _Key(shards.version, shards.place.size), pack(copy_to_host(shards.describe()))
        self._held.setdefault(key, {})[shards.place.position] = packed
        return key, packed

    def _forget_all_but_snapshot(self) -> None:
        self._held = {self._snapshot.key: self._held[self._snapshot.key]}

    def _reshard(self, key: _Key) -> Piece:
        held, me = self._held.get(key, {}), rank()
        holders: dict[int, list[int]] = {position: [] for position in range(key.size)}
        for holder, positions in enumerate(allgather_object(list(held), "pieces")):
            for position in positions:
                holders[position].append(holder)
        if lost := [position for position, ranks in holders.items() if not ranks]:
            raise PermanentHorovodInternalError(
                f"The optimizer's state cannot be recovered: the former ranks {lost} of {key.size} "
                "are gone, and so are all that had copies of their shards. Restart from a "
                "checkpoint, and consider more elastic_copies"
            )
        shapes = self._shards.describe()["shapes"]
        # For each rank, which rank provides each of the old pieces that it needs.
        plans = [
            {
                position: receiver if receiver in holders[position] else holders[position][0]
                for position in sources(Place(receiver, size()), key.size, shapes)
            }
            for receiver in range(size())
        ]
        outgoing_pieces: dict[int, dict[int, Piece]] = {}
        for position, packed in held.items():
            receivers = [
                receiver for receiver, plan in enumerate(plans) if plan.get(position) == me
            ]
            if not receivers:
                continue
            piece = unpack(packed)
            for receiver in receivers:
                fragment = copy_to_host(cut(piece, Place(receiver, size())))
                outgoing_pieces.setdefault(receiver, {})[position] = fragment
        fragments = outgoing_pieces.pop(me, {})
        outgoing = {
            receiver: pack(outgoing_pieces.pop(receiver)) for receiver in list(outgoing_pieces)
        }
        for packed in exchange_bytes(
            outgoing, sorted({*plans[me].values()} - {me}), global_process_set
        ):
            fragments.update(unpack(packed))
        return join([fragments[position] for position in plans[me]])


def choose_holders(
    locations: Sequence[tuple[object, int]], copies: int, to_every_host: bool
) -> list[set[int]]:
    """Return the ranks that back up each rank's piece, given each rank's host and local rank."""
    by_host: dict[object, list[int]] = {}
    for member in sorted(range(len(locations)), key=lambda each: locations[each][1]):
        by_host.setdefault(locations[member][0], []).append(member)
    # A host that loses slots keeps its lowest local ranks.
    keepers = {members[0] for members in by_host.values()} if to_every_host else set()
    # The ranks of one host tend to fail together. With a single host, protect against single ranks.
    domains = (
        list(by_host.values()) if len(by_host) > 1 else [[each] for each in range(len(locations))]
    )
    holders: list[set[int]] = [set() for _ in locations]
    for number, domain in enumerate(domains):
        others = (domains[number + 1 :] + domains[:number])[:copies]
        for location, member in enumerate(domain):
            holders[member] = ({other[location % len(other)] for other in others} | keepers) - {
                member
            }
    return holders
