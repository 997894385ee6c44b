"""Moves error buffers between ranks, for checkpoints. Each share travels only to who needs it."""

from __future__ import annotations

from typing import Mapping

from horovod.common.layout import rank
from horovod.common.objects import allgather_object, broadcast_object
from horovod.torch.collectives.pairwise import recv, send
from horovod.torch.one_bit.error_buffers import ErrorBuffers, Share, no_errors, only
from horovod.torch.one_bit.ownership import Place
from horovod.torch.one_bit.peers import Peers

_NAME = "one_bit.errors"


def gather_errors(
    errors: ErrorBuffers, counts: Mapping[int, int], peers: Peers, to: int
) -> ErrorBuffers:
    """Return every member's share on the rank `to`, and `errors` on the others."""
    own = errors.share_for(peers.place, counts)
    if peers.is_alone:
        return only(peers.place, own)
    if rank() != to:
        _send_share(own, to)
        return errors
    members = peers.place.members
    shares = {
        position: own if member == to else _receive_share(Place(position, members), counts, member)
        for position, member in enumerate(peers.process_set.ranks or ())
    }
    return ErrorBuffers(members, shares)


def scatter_errors(
    errors: ErrorBuffers, counts: Mapping[int, int], place: Place, root: int
) -> ErrorBuffers:
    """Give each rank of the job its share, if the root has them all. Else return `errors`."""
    if not broadcast_object(errors.is_complete, root, _NAME):
        return errors
    places = allgather_object(place, _NAME)
    if rank() != root:
        return only(place, _receive_share(place, counts, root))
    for other, their_place in enumerate(places):
        if other != root:
            _send_share(errors.share_for(their_place, counts), other)
    return only(place, errors.share_for(place, counts))


def _send_share(share: Share, receiver: int) -> None:
    for errors in share.values():
        for tensor in errors:
            send(tensor, receiver, _NAME)


def _receive_share(place: Place, counts: Mapping[int, int], sender: int) -> Share:
    share = no_errors().share_for(place, counts)
    for errors in share.values():
        for tensor in errors:
            recv(tensor, sender, _NAME)
    return share
