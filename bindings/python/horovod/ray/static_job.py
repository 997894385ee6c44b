"""A static job, whose actors stay alive and run one function after another."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from horovod.ray.coordinator import CoordinatorClient, JobEnded, ProxyStarted, Unreachable
from horovod.ray.settings import Settings, WorkerResources
from horovod.ray.worker import Location, Setup, create_worker
from horovod.runner import RankError
from horovod.runner.proxy import Watch

_LEAVING_SECONDS = 5  # A worker may be busy with a function that nobody waits for.


class StaticJob:
    """The constructor starts the job. `workers` are its actors, by rank."""

    def __init__(self, shape: GroupShape, settings: Settings, setup: Setup) -> None:
        self._seconds = settings.timeout_s
        self._has_all_ranks = False
        self._placement = contextlib.ExitStack()
        self._coordinator = CoordinatorClient()
        self.workers: list[Any] = []
        try:
            self._coordinator.call("open", settings.nics)
            nodes = place_workers(shape, settings.placement_group_timeout_s, self._placement)
            self.workers = [actor for node in nodes for actor, _ in node]
            self._give_ranks(nodes, setup)
            gather([actor.start_executable.remote(*setup.executable) for actor in self.workers])
        except BaseException:
            self.close()
            raise

    def submit(self, func: Callable[[Any], object]) -> list[Any]:
        """Start `func(executable)` on every worker, and return the ObjectRefs by rank."""
        shared = ray.put(func)
        return [actor.execute.remote(shared) for actor in self.workers]

    def close(self) -> None:
        """End every process, and free the resources."""
        with self._placement:  # End horovodrun before the actors, or it would report their deaths.
            if leaving := [actor.leave.remote() for actor in self.workers]:
                ray.wait(leaving, num_returns=len(leaving), timeout=_LEAVING_SECONDS)
                for each in leaving:  # Ray would print the errors that nobody has fetched.
                    with contextlib.suppress(RayError):
                        ray.get(each, timeout=0)
            self._coordinator.close(is_orderly=self._has_all_ranks)

    def _give_ranks(self, nodes: list[list[tuple[Any, Location]]], setup: Setup) -> None:
        slots = {node[0][1].node: len(node) for node in nodes}
        arrivals = iter(launch_proxies(self._coordinator, slots, setup.variables, self._seconds))
        self._has_all_ranks = True
        orders = {}
        for node in nodes:
            neighbours = [place for _, place in node]
            for (actor, place), arrival in zip(node, arrivals):
                orders[arrival.proxy] = Watch(place.pid)
                actor.update_env_vars.remote(setup.variables_for(arrival.variables, neighbours))
        self._coordinator.call("tell", orders)


def launch_proxies(
    coordinator: CoordinatorClient, slots: dict[str, int], variables: dict[str, str], seconds: float
) -> list[ProxyStarted]:
    """Start horovodrun with so many ranks on each node, and return its proxies by rank."""
    deadline = time.monotonic() + seconds
    count = sum(slots.values())
    arrivals: list[ProxyStarted] = []
    absent = coordinator.call("offer", slots, seconds)
    if not absent:
        coordinator.call("launch", [f"--num-proc={count}"], variables, False)
    while len(arrivals) < count:
        left = 0.0 if absent else max(0.0, deadline - time.monotonic())
        events = coordinator.call("poll", left)
        if not events:
            late = f"the nodes {', '.join(absent)}" if absent else "horovodrun's ranks"
            raise TimeoutError(
                f"Timed out after {seconds:g} s, waiting for {late}. Every node must "
                "reach the driver's on any port. If it is only slow, raise timeout_s"
            )
        for event in events:
            if isinstance(event, ProxyStarted):
                arrivals.append(event)
            elif isinstance(event, Unreachable):
                raise RankError(event.message)
            elif isinstance(event, JobEnded):
                raise RankError(f"the job could not start:\n{event.last_errors.rstrip()}")
    return sorted(arrivals, key=lambda each: int(each.variables["HOROVOD_RANK"]))


def gather(references: list[Any]) -> list[Any]:
    """Return the results. Raise the first failure at once, as other ranks may wait for that one."""
    results, pending = {}, references
    while pending:
        (ready,), pending = ray.wait(pending)
        results[ready] = ray.get(ready)
    return [results[each] for each in references]


class GroupShape(NamedTuple):
    """The placement group that a static job needs."""

    per_worker: WorkerResources
    bundles: int
    workers_per_bundle: int
    strategy: str
    may_use_current_group: bool  # Whether the caller's own group may be used instead.

    @property
    def worker_count(self) -> int:
        """How many workers it has room for."""
        return self.bundles * self.workers_per_bundle


def place_workers(
    shape: GroupShape, seconds: float, undo: contextlib.ExitStack
) -> list[list[tuple[Any, Location]]]:
    """Return each node's actors and their locations. `undo` gets the callbacks to free them."""
    deadline = time.monotonic() + seconds
    group = ray.util.get_current_placement_group() if shape.may_use_current_group else None
    if group is None:
        bundles = [shape.per_worker.bundle(shape.workers_per_bundle)] * shape.bundles
        group = ray.util.placement_group(bundles, strategy=shape.strategy)
        undo.callback(ray.util.remove_placement_group, group)
        if not ray.wait([group.ready()], timeout=seconds)[0]:
            spread = ", each on another node" if shape.strategy == "STRICT_SPREAD" else ""
            raise _timeout(seconds, f"{shape.bundles} x {bundles[0]}{spread}", _describe_cluster())
        indices = [rank // shape.workers_per_bundle for rank in range(shape.worker_count)]
        room = _describe_cluster
    else:
        indices = [-1] * shape.worker_count
        room = _describe_own_group

    actors = []
    for index in indices:
        actors.append(
            create_worker(shape.per_worker, PlacementGroupSchedulingStrategy(group, index))
        )
        undo.callback(ray.kill, actors[-1])
    places = [actor.locate.remote() for actor in actors]
    left = max(0.0, deadline - time.monotonic())
    if late := ray.wait(places, num_returns=len(places), timeout=left)[1]:
        raise _timeout(seconds, f"{len(late)} of {len(actors)} workers", room())
    nodes: dict[str, list[tuple[Any, Location]]] = {}
    for actor, place in zip(actors, ray.get(places)):
        nodes.setdefault(place.node, []).append((actor, place))
    return list(nodes.values())


def _describe_cluster() -> str:
    free, total = ray.available_resources(), ray.cluster_resources()
    amounts = [f"{free.get(key, 0):g} of {total.get(key, 0):g} {key}s" for key in ("CPU", "GPU")]
    nodes = sum(node["Alive"] for node in ray.nodes())
    return f"{' and '.join(amounts)} are free, on {nodes} node(s)"


def _describe_own_group() -> str:
    return f"the current placement group has {ray.util.get_current_placement_group().bundle_specs}"


def _timeout(seconds: float, wanted: str, room: str) -> TimeoutError:
    return TimeoutError(
        f"Timed out after {seconds:g} s, waiting for Ray to place {wanted}: {room}. Ask for less, "
        "give Ray more, or raise placement_group_timeout_s"
    )
