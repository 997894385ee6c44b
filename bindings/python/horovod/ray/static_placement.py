"""Has Ray place the workers of a static job."""

from __future__ import annotations

import contextlib
import time
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from horovod.ray.demand import Demand
from horovod.ray.worker import Place, create_worker


class Shape(NamedTuple):
    """The placement group that a static job needs."""

    demand: Demand
    bundles: int
    workers_per_bundle: int
    strategy: str
    may_borrow: bool  # Whether the caller's own group will do.

    @property
    def worker_count(self) -> int:
        """How many workers it has room for."""
        return self.bundles * self.workers_per_bundle


def place_workers(
    shape: Shape, seconds: float, undo: contextlib.ExitStack
) -> list[list[tuple[Any, Place]]]:
    """Return each node's actors with their places. `undo` ends them, and frees their resources."""
    deadline = time.monotonic() + seconds
    group = ray.util.get_current_placement_group() if shape.may_borrow else None
    if group is None:
        bundles = [shape.demand.bundle(shape.workers_per_bundle)] * shape.bundles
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
        actors.append(create_worker(shape.demand, PlacementGroupSchedulingStrategy(group, index)))
        undo.callback(ray.kill, actors[-1])
    places = [actor.locate.remote() for actor in actors]
    left = max(0.0, deadline - time.monotonic())
    if late := ray.wait(places, num_returns=len(places), timeout=left)[1]:
        raise _timeout(seconds, f"{len(late)} of {len(actors)} workers", room())
    nodes: dict[str, list[tuple[Any, Place]]] = {}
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
