"""Hands the function to each rank, and collects what became of it."""

from __future__ import annotations

import pickle
from typing import NamedTuple

from horovod.runner.channel import Channel
from horovod.runner.listener import Listener


class Outcome(NamedTuple):
    """How the function ended on one rank."""

    rank: int
    pickled: bytes  # Its result or its exception; empty for an exception that has no pickle.
    traceback: str  # Empty if it returned.


class CallServer(Listener):
    """Serves `call` until it is closed. `outcomes` are in order of arrival."""

    def __init__(self, call: bytes, rank_count: int, addresses: str) -> None:
        self.outcomes: list[Outcome] = []
        self._call = call
        super().__init__(self._serve_rank, rank_count, addresses)

    def _serve_rank(self, channel: Channel, _: bytes) -> None:
        channel.send(self._call)
        self.outcomes.append(Outcome(*pickle.loads(channel.receive())))
        channel.send(b"")
