"""A job whose actors stay, and run one function after another."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable

import ray
from ray.exceptions import RayError

from horovod.ray.events import Arrived, Ended, Unreachable
from horovod.ray.settings import Settings
from horovod.ray.static_placement import Shape, place_workers
from horovod.ray.supervision import Supervision
from horovod.ray.worker import Place, Setup
from horovod.runner import RankError
from horovod.runner.placement.proxy import Watch

_LEAVING_SECONDS = 5  # A worker may be busy with a function that nobody waits for.


class StaticJob:
    """Starts at once. `workers` are the actors by rank."""

    def __init__(self, shape: Shape, settings: Settings, setup: Setup) -> None:
        self._seconds = settings.timeout_s
        self._is_whole = False
        self._placement = contextlib.ExitStack()
        self._supervision = Supervision()
        self.workers: list[Any] = []
        try:
            self._supervision.call("open", shape.worker_count, settings.nics)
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
        with self._placement:  # horovodrun goes before the actors, or it would report their deaths.
            if leaving := [actor.leave.remote() for actor in self.workers]:
                ray.wait(leaving, num_returns=len(leaving), timeout=_LEAVING_SECONDS)
                for each in leaving:  # Ray would print the errors that nobody has fetched.
                    with contextlib.suppress(RayError):
                        ray.get(each, timeout=0)
            self._supervision.close(is_orderly=self._is_whole)

    def _give_ranks(self, nodes: list[list[tuple[Any, Place]]], setup: Setup) -> None:
        self._supervision.call("offer", {node[0][1].node: len(node) for node in nodes})
        arrivals = iter(self._launch(setup))
        self._is_whole = True
        orders = {}
        for node in nodes:
            neighbours = [place for _, place in node]
            for (actor, place), arrival in zip(node, arrivals):
                orders[arrival.proxy] = Watch(place.pid)
                actor.update_env_vars.remote(setup.variables_for(arrival.variables, neighbours))
        self._supervision.call("tell", orders)

    def _launch(self, setup: Setup) -> list[Arrived]:
        """Return the proxies by rank."""
        deadline = time.monotonic() + self._seconds
        count = len(self.workers)
        arrivals: list[Arrived] = []
        absent = self._supervision.call("await_posts", self._seconds)
        if not absent:
            self._supervision.call("launch", [f"--num-proc={count}"], setup.variables, False)
        while len(arrivals) < count:
            left = 0.0 if absent else max(0.0, deadline - time.monotonic())
            events = self._supervision.call("poll", left)
            if not events:
                late = f"the nodes {', '.join(absent)}" if absent else "horovodrun's ranks"
                raise TimeoutError(
                    f"Timed out after {self._seconds:g} s, waiting for {late}. Every node must "
                    "reach the driver's on any port. If it is only slow, raise timeout_s"
                )
            for event in events:
                if isinstance(event, Arrived):
                    arrivals.append(event)
                elif isinstance(event, Unreachable):
                    raise RankError(event.message)
                elif isinstance(event, Ended):
                    raise RankError(f"the job could not start:\n{event.last_errors.rstrip()}")
        return sorted(arrivals, key=lambda each: int(each.variables["HOROVOD_RANK"]))


def gather(references: list[Any]) -> list[Any]:
    """Return the results. The first failure is raised at once, as others may wait for it."""
    results, pending = {}, references
    while pending:
        (ready,), pending = ray.wait(pending)
        results[ready] = ray.get(ready)
    return [results[each] for each in references]
