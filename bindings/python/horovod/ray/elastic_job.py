"""An elastic job. Each function that it runs gets new actors, and its own horovodrun."""

from __future__ import annotations

import contextlib
import pickle
import time
from dataclasses import dataclass
from typing import Any, Callable, Container, Iterable

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from horovod.ray.coordinator import (
    CoordinatorClient,
    JobEnded,
    Logged,
    ProxyExited,
    ProxyStarted,
    Unreachable,
)
from horovod.ray.elastic_v2 import NodeFinder, RayHostDiscovery
from horovod.ray.settings import ElasticOptions, Settings, check_callable
from horovod.ray.worker import Location, Setup, create_worker
from horovod.runner import RankError
from horovod.runner.function_job import Outcome, explain_failure
from horovod.runner.proxy import LOST, Exit, Watch

Callback = Callable[[Any], object]

_DISCOVERY_SECONDS = 1  # The same period as horovodrun's own discovery.
_RETRY_SECONDS = 60  # How long the job gets to form, before a full node is tried again.
_NOTICE_SECONDS = 3  # How long it takes until horovodrun has read a new offer.


class ElasticJob:
    """The constructor waits for the first slots. Between runs the job holds no resources."""

    def __init__(
        self, elastic: ElasticOptions, settings: Settings, override_discovery: bool, setup: Setup
    ) -> None:
        self._elastic, self._settings, self._setup = elastic, settings, setup
        cpus, gpus = elastic.per_worker
        self._finder = NodeFinder(
            RayHostDiscovery(gpus > 0, cpus, gpus) if override_discovery else settings.discovery
        )
        deadline = time.monotonic() + elastic.slot_seconds
        while (count := sum(self._finder.find_slots().values())) < elastic.least:
            self._finder.warn_once(f"waiting for {elastic.least} slots: Ray's nodes have {count}")
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"Timed out after {elastic.slot_seconds:g} s, waiting for {elastic.least} "
                    f"slots of {elastic.per_worker.bundle()}: Ray's nodes have {count}. Ask for "
                    "less, add nodes, or raise elastic_timeout"
                )
            time.sleep(_DISCOVERY_SECONDS)

    def run(self, func: Callable[[Any], object], callbacks: Iterable[Callback] | None) -> list[Any]:
        """Call `func(executable)` on each worker, and return the results by the final ranks."""
        callbacks = list(callbacks or ())
        for each in callbacks:
            check_callable("each of callbacks", each)
        elastic, settings, slots = self._elastic, self._settings, self._finder.find_slots()
        with contextlib.closing(CoordinatorClient()) as coordinator:
            seconds = settings.placement_group_timeout_s
            pool = _WorkerPool(coordinator, elastic, seconds, self._setup, func, bool(callbacks))
            with contextlib.closing(pool):
                coordinator.call("open", settings.nics)
                # Wait, or the job would start on the fastest node and reset for each other.
                coordinator.call("offer", pool.limit(slots), settings.timeout_s)
                coordinator.call("launch", elastic.options, self._setup.variables, True)
                status, last_errors = self._follow(coordinator, pool, callbacks)
        if status != 0:
            raise explain_failure(status, last_errors, pool.outcomes, False, is_elastic=True)
        if not pool.results:
            raise RankError("every worker left the job before the function returned")
        return [pool.results.get(rank) for rank in range(max(elastic.least, max(pool.results) + 1))]

    def _follow(
        self, coordinator: CoordinatorClient, pool: _WorkerPool, callbacks: list[Callback]
    ) -> JobEnded:
        events = coordinator.actor.poll.remote(_DISCOVERY_SECONDS)
        next_discovery = time.monotonic() + _DISCOVERY_SECONDS
        while True:
            awaited = [events, *pool.awaited()]
            ray.wait(awaited)
            ready = set(ray.wait(awaited, num_returns=len(awaited), timeout=0)[0])
            pool.advance(ready)
            if time.monotonic() >= next_discovery:
                self._discover(coordinator, pool)
                next_discovery = time.monotonic() + _DISCOVERY_SECONDS
            if events not in ready:
                continue
            for event in coordinator.fetch(events):
                if isinstance(event, ProxyStarted):
                    pool.start_worker(event)
                elif isinstance(event, ProxyExited):
                    pool.kill_worker(event.proxy)
                elif isinstance(event, Logged):
                    entry = pickle.loads(event.pickled)
                    for callback in callbacks:
                        callback(entry)
                elif isinstance(event, Unreachable):
                    self._finder.warn_once(event.message)
                else:
                    return JobEnded(*event)
            events = coordinator.actor.poll.remote(_DISCOVERY_SECONDS)

    def _discover(self, coordinator: CoordinatorClient, pool: _WorkerPool) -> None:
        try:
            slots = self._finder.find_slots()
        except Exception as error:
            return self._finder.warn_once(f"the discovery failed; its last list holds: {error!r}")
        coordinator.call("offer", pool.limit(slots))
        return pool.crash(self._finder.find_crashed_nodes())


@dataclass
class _WorkerRecord:
    proxy: int
    variables: dict[str, str]
    actor: Any
    awaited: Any  # The ObjectRef of its location, later of its outcome, or None.
    deadline: float | None  # None once it has started the function.
    place: Location | None = None
    earliest_start: float = 0.0

    @property
    def node(self) -> str:
        return self.variables["HOROVOD_HOSTNAME"]

    def number(self, name: str) -> int:
        return int(self.variables[f"HOROVOD_{name}"])


class _WorkerPool:
    """Gives each proxy a worker actor, and ends each of the two when the other ends.

    Args:
        coordinator: The coordinator of this run.
        elastic: The job's options.
        seconds: How long Ray may take to start a worker.
        setup: What each worker gets before the function.
        func: The function that each worker calls with its executable.
        wants_logs: Whether to forward the workers' calls of `ray_logger.log`.

    Attributes:
        outcomes: How each worker ended, in order of arrival.
        results: The function's results, by final rank.
    """

    def __init__(
        self,
        coordinator: CoordinatorClient,
        elastic: ElasticOptions,
        seconds: float,
        setup: Setup,
        func: Callable[[Any], object],
        wants_logs: bool,
    ) -> None:
        self._coordinator, self._per_worker, self._seconds = (
            coordinator,
            elastic.per_worker,
            seconds,
        )
        self._least = elastic.least
        self._setup, self._wants_logs = setup, wants_logs
        self._task = ray.put(setup), ray.put(func)
        self._records: dict[int, _WorkerRecord] = {}
        self._offered: dict[str, int] = {}
        # By node: how many workers fit, and until when that limit holds.
        self._full: dict[str, tuple[int, float]] = {}
        self.outcomes: list[Outcome] = []
        self.results: dict[int, Any] = {}

    def limit(self, slots: dict[str, int]) -> dict[str, int]:
        """Return the slots to offer: `slots`, less those that Ray recently had no room for."""
        now = time.monotonic()
        room = {node: count for node, (count, until) in self._full.items() if now < until}
        counts = {node: min(count, room.get(node, count)) for node, count in slots.items()}
        self._offered = {node: count for node, count in counts.items() if count}
        return self._offered

    def start_worker(self, arrival: ProxyStarted) -> None:
        """Have Ray start an actor on that proxy's node."""
        node = NodeAffinitySchedulingStrategy(arrival.variables["HOROVOD_HOSTNAME"], soft=False)
        actor = create_worker(self._per_worker, node)
        deadline = time.monotonic() + self._seconds
        self._records[arrival.proxy] = _WorkerRecord(
            *arrival, actor, actor.locate.remote(), deadline
        )

    def kill_worker(self, proxy: int) -> None:
        """End that proxy's actor."""
        ray.kill(self._records.pop(proxy).actor)

    def crash(self, nodes: Container[str]) -> None:
        """Kill the actors on these nodes, without telling horovodrun."""
        for record in self._records.values():
            if record.node in nodes:
                ray.kill(record.actor)

    def close(self) -> None:
        """End all actors."""
        for proxy in list(self._records):
            self.kill_worker(proxy)

    def awaited(self) -> list[Any]:
        """Return the ObjectRefs for which `advance` waits."""
        return [record.awaited for record in self._records.values() if record.awaited is not None]

    def advance(self, ready: Container[Any]) -> None:
        """Handle the ObjectRefs that are ready, and start the workers that can start."""
        for record in self._records.values():
            if record.awaited is not None and record.awaited in ready:
                self._handle_result(record)
        for record in self._records.values():
            if record.deadline is None or time.monotonic() < record.earliest_start:
                continue
            if record.place and (neighbours := self._neighbours(record)) is not None:
                self._start_function(record, record.place, neighbours)
            elif time.monotonic() > record.deadline:
                self._give_up_slot(record)

    def _placed_nodes(self) -> list[str]:
        return [each.node for each in self._records.values() if each.place]

    def _note_place(self, record: _WorkerRecord, place: Location) -> None:
        now = time.monotonic()
        count, until = self._full.get(record.node, (0, now))
        record.place = place
        if now < until and (placed := self._placed_nodes().count(record.node)) > count:
            # Offer the extra slot first. Otherwise this worker would replace one in a dropped slot,
            # which may hold the state.
            self._full[record.node] = placed, until
            record.earliest_start = now + _NOTICE_SECONDS
        # Later than the deadlines of the node's other workers, which it waits for.
        record.deadline = now + 3 * self._seconds

    def _give_up_slot(self, record: _WorkerRecord) -> None:
        placed = self._placed_nodes()
        if record.place or len(placed) < self._least:
            wanted = f"{self._per_worker.bundle()} for each worker"
            self._end(record, LOST, f"Ray has had no room for {wanted} in {self._seconds:g} s")
        else:
            # Offer fewer slots. horovodrun drops the node's last ones, and if this is not one of
            # them, it gets their resources.
            record.deadline = time.monotonic() + self._seconds
            self._full[record.node] = placed.count(record.node), record.deadline + _RETRY_SECONDS

    def _neighbours(self, record: _WorkerRecord) -> list[Location] | None:
        """Return the workers whose GPUs this one will see, or None until all are placed."""
        if not self._per_worker.gpus:
            return []
        places = {
            each.number("LOCAL_RANK"): each.place
            for each in self._records.values()
            if each.node == record.node and each.place
        }
        count = min(record.number("LOCAL_SIZE"), self._offered.get(record.node, 0))
        slots = range(max(count, record.number("LOCAL_RANK") + 1))
        return [places[slot] for slot in slots] if places.keys() >= set(slots) else None

    def _start_function(
        self, record: _WorkerRecord, place: Location, neighbours: list[Location]
    ) -> None:
        self._coordinator.call("tell", {record.proxy: Watch(place.pid)})
        record.actor.update_env_vars.remote(self._setup.variables_for(record.variables, neighbours))
        if self._wants_logs:
            record.actor.set_queue.remote(self._coordinator)
        record.awaited, record.deadline = record.actor.attempt.remote(*self._task), None

    def _handle_result(self, record: _WorkerRecord) -> None:
        reference, record.awaited = record.awaited, None
        try:
            answer = ray.get(reference)
        except RayTaskError as error:  # The function or its result could not be pickled.
            answer = Outcome(record.number("RANK"), b"", str(error)), None
        except RayError as error:
            record.place = None  # Its GPUs may belong to another actor by now.
            return self._end(record, LOST, str(error))
        if isinstance(answer, Location):
            return self._note_place(record, answer)
        outcome, result = answer
        if outcome is not None:
            self.outcomes.append(outcome)
            if outcome.traceback:
                return self._end(record, 1, outcome.traceback.rstrip().splitlines()[-1])
            self.results[outcome.rank] = result
        return self._end(record, 0)

    def _end(self, record: _WorkerRecord, status: int, message: str = "") -> None:
        """Make the proxy exit. The actor stays until then, or the proxy would report its death."""
        record.awaited = record.deadline = None
        self._coordinator.call("tell", {record.proxy: Exit(status, message)})
