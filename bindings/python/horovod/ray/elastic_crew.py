"""Gives each proxy of an elastic job an actor, and ends each of the two with the other."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any, Callable, Container

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from horovod.ray.elastic_rules import Rules
from horovod.ray.events import Arrived
from horovod.ray.supervision import Supervision
from horovod.ray.worker import Place, Setup, create_worker
from horovod.runner.call_server import Outcome
from horovod.runner.placement.proxy import LOST, Exit, Watch

_RESPITE_SECONDS = 60  # For the job to form, before a full node is tried again.
_NOTICE_SECONDS = 3  # For an offer to be made, and for horovodrun to read it.


@dataclass
class _Hand:
    proxy: int
    variables: dict[str, str]
    actor: Any
    awaited: Any  # The ObjectRef of its place, and later of its outcome. Or None.
    deadline: float | None  # Until it is at work.
    place: Place | None = None
    earliest_start: float = 0.0

    @property
    def node(self) -> str:
        return self.variables["HOROVOD_HOSTNAME"]

    def number(self, name: str) -> int:
        return int(self.variables[f"HOROVOD_{name}"])


class Crew:
    """The actors of one run. `outcomes` are in order of arrival, and `results` by final rank.

    Args:
        supervision: The run's.
        rules: The job's.
        seconds: How long Ray may take to start a worker.
        setup: For each worker.
        func: What each then calls, with its executable.
        wants_logs: Whether to pass on what they give to `ray_logger`.
    """

    def __init__(
        self,
        supervision: Supervision,
        rules: Rules,
        seconds: float,
        setup: Setup,
        func: Callable[[Any], object],
        wants_logs: bool,
    ) -> None:
        self._supervision, self._demand, self._seconds = supervision, rules.demand, seconds
        self._least = rules.least
        self._setup, self._wants_logs = setup, wants_logs
        self._task = ray.put(setup), ray.put(func)
        self._hands: dict[int, _Hand] = {}
        self._offered: dict[str, int] = {}
        self._full: dict[str, tuple[int, float]] = {}  # By node: what fits, and until when.
        self.outcomes: list[Outcome] = []
        self.results: dict[int, Any] = {}

    def limit(self, slots: dict[str, int]) -> dict[str, int]:
        """Return the slots to offer: these, less those that Ray has lately had no room for."""
        now = time.monotonic()
        room = {node: count for node, (count, until) in self._full.items() if now < until}
        counts = {node: min(count, room.get(node, count)) for node, count in slots.items()}
        self._offered = {node: count for node, count in counts.items() if count}
        return self._offered

    def hire(self, arrival: Arrived) -> None:
        """Have Ray start an actor on that proxy's node."""
        node = NodeAffinitySchedulingStrategy(arrival.variables["HOROVOD_HOSTNAME"], soft=False)
        actor = create_worker(self._demand, node)
        deadline = time.monotonic() + self._seconds
        self._hands[arrival.proxy] = _Hand(*arrival, actor, actor.locate.remote(), deadline)

    def dismiss(self, proxy: int) -> None:
        """End that proxy's actor."""
        ray.kill(self._hands.pop(proxy).actor)

    def crash(self, nodes: Container[str]) -> None:
        """Kill the actors there, and let horovodrun find out."""
        for hand in self._hands.values():
            if hand.node in nodes:
                ray.kill(hand.actor)

    def close(self) -> None:
        """End all actors."""
        for proxy in list(self._hands):
            self.dismiss(proxy)

    def awaited(self) -> list[Any]:
        """Return the ObjectRefs for which `advance` waits."""
        return [hand.awaited for hand in self._hands.values() if hand.awaited is not None]

    def advance(self, ready: Container[Any]) -> None:
        """Take each actor as far as it can go, now that these ObjectRefs are ready."""
        for hand in self._hands.values():
            if hand.awaited is not None and hand.awaited in ready:
                self._hear(hand)
        for hand in self._hands.values():
            if hand.deadline is None or time.monotonic() < hand.earliest_start:
                continue
            if hand.place and (neighbours := self._neighbours(hand)) is not None:
                self._set_to_work(hand, hand.place, neighbours)
            elif time.monotonic() > hand.deadline:
                self._give_up_slot(hand)

    def _placed_nodes(self) -> list[str]:
        return [each.node for each in self._hands.values() if each.place]

    def _note_place(self, hand: _Hand, place: Place) -> None:
        now = time.monotonic()
        count, until = self._full.get(hand.node, (0, now))
        hand.place = place
        if now < until and (placed := self._placed_nodes().count(hand.node)) > count:
            # Or this worker would take over from one in a dropped slot, which may hold the state.
            self._full[hand.node] = placed, until
            hand.earliest_start = now + _NOTICE_SECONDS
        hand.deadline = now + 3 * self._seconds  # Its neighbours' time must run out first.

    def _give_up_slot(self, hand: _Hand) -> None:
        placed = self._placed_nodes()
        if hand.place or len(placed) < self._least:
            wanted = f"{self._demand.bundle()} for each worker"
            self._end(hand, LOST, f"Ray has had no room for {wanted} in {self._seconds:g} s")
        else:
            # horovodrun drops the node's last slots. If this is not one, it gets their resources.
            hand.deadline = time.monotonic() + self._seconds
            self._full[hand.node] = placed.count(hand.node), hand.deadline + _RESPITE_SECONDS

    def _neighbours(self, hand: _Hand) -> list[Place] | None:
        """Return whose GPUs it is to see, by local rank, or None while some have none."""
        if not self._demand.gpus:
            return []
        places = {
            each.number("LOCAL_RANK"): each.place
            for each in self._hands.values()
            if each.node == hand.node and each.place
        }
        count = min(hand.number("LOCAL_SIZE"), self._offered.get(hand.node, 0))
        slots = range(max(count, hand.number("LOCAL_RANK") + 1))
        return [places[slot] for slot in slots] if places.keys() >= set(slots) else None

    def _set_to_work(self, hand: _Hand, place: Place, neighbours: list[Place]) -> None:
        self._supervision.call("tell", {hand.proxy: Watch(place.pid)})
        hand.actor.update_env_vars.remote(self._setup.variables_for(hand.variables, neighbours))
        if self._wants_logs:
            hand.actor.set_queue.remote(self._supervision)
        hand.awaited, hand.deadline = hand.actor.attempt.remote(*self._task), None

    def _hear(self, hand: _Hand) -> None:
        reference, hand.awaited = hand.awaited, None
        try:
            answer = ray.get(reference)
        except RayTaskError as error:  # The function or its result could not travel.
            answer = Outcome(hand.number("RANK"), b"", str(error)), None
        except RayError as error:
            hand.place = None  # Its GPUs may be another's by now.
            return self._end(hand, LOST, str(error))
        if isinstance(answer, Place):
            return self._note_place(hand, answer)
        outcome, result = answer
        if outcome is not None:
            self.outcomes.append(outcome)
            if outcome.traceback:
                return self._end(hand, 1, outcome.traceback.rstrip().splitlines()[-1])
            self.results[outcome.rank] = result
        return self._end(hand, 0)

    def _end(self, hand: _Hand, status: int, complaint: str = "") -> None:
        """The actor stays until the proxy has left, which would else report its death."""
        hand.awaited = hand.deadline = None
        self._supervision.call("tell", {hand.proxy: Exit(status, complaint)})
