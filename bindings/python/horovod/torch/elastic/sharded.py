"""Keeps a ShardedOptimizer's state whole while ranks come and go.

Before each snapshot, every rank gives a copy of its piece to another host. A sync divides the state
of rank 0's snapshot anew, from whichever ranks hold its pieces.
"""

from __future__ import annotations

import os
from typing import Any, NamedTuple, Sequence

from torch import Tensor

from horovod.common.agreement import on_any_rank
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.gpus import confirm_gpu_results
from horovod.common.layout import local_rank, rank, size
from horovod.common.life_cycle import is_elastic
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.process_sets import global_process_set
from horovod.torch.elastic.handler import StateHandler
from horovod.torch.sharding.pieces import Piece, Place, copy_to_host, cut, join, sources
from horovod.torch.sharding.shards import Shards, Source, Version
from horovod.torch.sharding.transfer import broadcast_shards, pack, trade, unpack


class _Key(NamedTuple):
    """Names one division of one state."""

    version: Version
    size: int


class _Snapshot(NamedTuple):
    key: _Key
    position: int
    groups: list[dict[str, Any]]
    source: Source | None


class ShardedOptimizerHandler(StateHandler):
    """`save` and `restore` stay on this rank, as with any handler. `spread` comes before `save`."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._held: dict[_Key, dict[int, Tensor]] = {}
        self._just_spread: _Key | None = None
        self._snapshot: _Snapshot

    def spread(self, is_settled: bool, to_every_host: bool = False) -> None:
        """Return once other ranks have copies of every rank's present piece.

        Args:
            is_settled: No sync is under way, so all ranks have the same snapshot.
            to_every_host: Each host gets all pieces, since nobody knows which hosts will stay.
        """
        if not is_elastic():
            return
        confirm_gpu_results()
        seat, version = (os.environ.get("HOROVOD_HOSTNAME"), local_rank()), self._shards.version
        # Nobody gets past this while another rank might yet go back to an older snapshot.
        seats, versions = zip(*allgather_object((seat, version), "seats"))
        if version.was_broadcast and set(versions) == {version}:
            # All have loaded their pieces. The checkpoint may be gone by the time of a recovery.
            self._shards.source = None
        if is_settled:
            self._forget_all_but_snapshot()
        key, own = self._hold_own_piece()
        holders = choose_holders(seats, self.value.elastic_copies, to_every_host)
        senders = [sender for sender, theirs in enumerate(holders) if rank() in theirs]
        copies = trade(dict.fromkeys(holders[rank()], own), senders, global_process_set)
        self._held[key].update(zip(senders, copies))
        on_any_rank("pieces have arrived", True)
        self._just_spread = key

    def save(self) -> None:
        """Keep this rank's piece, beside the copies that it has of others."""
        shards = self._shards
        key = _Key(shards.version, shards.place.size)
        if key != self._just_spread:
            self._hold_own_piece()
        self._just_spread = None
        self._snapshot = _Snapshot(key, shards.place.position, shards.copy_groups(), shards.source)
        if not is_elastic():
            self._forget_all_but_snapshot()

    def set_value(self, value: Any) -> None:
        """Handle another ShardedOptimizer from now on, whose pieces only a commit will spread."""
        self._held = {}
        self._just_spread = None
        super().set_value(value)

    def restore(self) -> None:
        """Go back to this rank's piece of the snapshot, until a sync divides the state anew."""
        key, position, groups, source = self._snapshot
        piece: Piece = unpack(self._held[key][position])
        del self._shards.groups[len(groups) :]  # The script will add them again.
        self._shards.adopt({**piece, "groups": groups}, key.version)
        self._shards.source = source
        self._just_spread = None

    def sync(self) -> None:
        """Give each rank its piece of the state that rank 0 has just saved."""
        own = self._snapshot
        key, groups, has_source = broadcast_object((own.key, own.groups, own.source is not None))
        if has_source or not is_elastic():
            broadcast_shards(self._shards, min(self._shards.process_set.ranks or [0]))
        else:
            self._shards.adopt({**self._divide_anew(key), "groups": groups}, key.version)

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

    def _divide_anew(self, key: _Key) -> Piece:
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
        # For each rank, who provides each of the former pieces that it needs.
        plans = [
            {
                position: taker if taker in holders[position] else holders[position][0]
                for position in sources(Place(taker, size()), key.size, shapes)
            }
            for taker in range(size())
        ]
        parcels: dict[int, dict[int, Piece]] = {}
        for position, packed in held.items():
            takers = [taker for taker, plan in enumerate(plans) if plan.get(position) == me]
            if not takers:
                continue
            piece = unpack(packed)
            for taker in takers:
                fragment = copy_to_host(cut(piece, Place(taker, size())))
                parcels.setdefault(taker, {})[position] = fragment
        fragments = parcels.pop(me, {})
        outgoing = {taker: pack(parcels.pop(taker)) for taker in list(parcels)}
        for packed in trade(outgoing, sorted({*plans[me].values()} - {me}), global_process_set):
            fragments.update(unpack(packed))
        return join([fragments[position] for position in plans[me]])


def choose_holders(
    seats: Sequence[tuple[object, int]], copies: int, to_every_host: bool
) -> list[set[int]]:
    """Return the other ranks that keep each rank's piece, given each one's host and local rank."""
    by_host: dict[object, list[int]] = {}
    for member in sorted(range(len(seats)), key=lambda each: seats[each][1]):
        by_host.setdefault(seats[member][0], []).append(member)
    # A host that gives up slots keeps its lowest local ranks.
    keepers = {members[0] for members in by_host.values()} if to_every_host else set()
    # Ranks of one host tend to go together. If there is only one, all depends on it anyway.
    teams = list(by_host.values()) if len(by_host) > 1 else [[each] for each in range(len(seats))]
    holders: list[set[int]] = [set() for _ in seats]
    for number, team in enumerate(teams):
        others = (teams[number + 1 :] + teams[:number])[:copies]
        for seat, member in enumerate(team):
            holders[member] = ({other[seat % len(other)] for other in others} | keepers) - {member}
    return holders
