"""An elastic job. Each function that it runs gets new actors, and a horovodrun of its own."""

from __future__ import annotations

import contextlib
import pickle
import time
from typing import Any, Callable, Iterable

import ray

from horovod.ray.arguments import check_callable
from horovod.ray.elastic_crew import Crew
from horovod.ray.elastic_rules import Rules
from horovod.ray.elastic_v2 import RayHostDiscovery
from horovod.ray.events import Arrived, Ended, Left, Logged, Unreachable
from horovod.ray.nodes import NodeFinder
from horovod.ray.settings import Settings
from horovod.ray.supervision import Supervision
from horovod.ray.worker import Setup
from horovod.runner import RankError
from horovod.runner.function_job import explain_failure

Callback = Callable[[Any], object]

_DISCOVERY_SECONDS = 1  # As often as horovodrun looks.


class ElasticJob:
    """Waits for the first slots, and holds no resources between its runs."""

    def __init__(
        self, rules: Rules, settings: Settings, override_discovery: bool, setup: Setup
    ) -> None:
        self._rules, self._settings, self._setup = rules, settings, setup
        cpus, gpus = rules.demand
        self._finder = NodeFinder(
            RayHostDiscovery(gpus > 0, cpus, gpus) if override_discovery else settings.discovery
        )
        deadline = time.monotonic() + rules.slot_seconds
        while (count := sum(self._finder.find_slots().values())) < rules.least:
            self._finder.warn_once(f"waiting for {rules.least} slots: Ray's nodes have {count}")
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"Timed out after {rules.slot_seconds:g} s, waiting for {rules.least} slots of "
                    f"{rules.demand.bundle()}: Ray's nodes have {count}. Ask for less, add nodes, "
                    "or raise elastic_timeout"
                )
            time.sleep(_DISCOVERY_SECONDS)

    def run(self, func: Callable[[Any], object], callbacks: Iterable[Callback] | None) -> list[Any]:
        """Call `func(executable)` on each worker, and return the results by the final ranks."""
        callbacks = list(callbacks or ())
        for each in callbacks:
            check_callable("each of callbacks", each)
        rules, settings, slots = self._rules, self._settings, self._finder.find_slots()
        with contextlib.closing(Supervision()) as supervision:
            seconds = settings.placement_group_timeout_s
            crew = Crew(supervision, rules, seconds, self._setup, func, bool(callbacks))
            with contextlib.closing(crew):
                supervision.call("open", max(rules.least, sum(slots.values())), settings.nics)
                supervision.call("offer", crew.limit(slots))
                # Or the job would start on the quickest node, and be reset for each other.
                supervision.call("await_posts", settings.timeout_s)
                supervision.call("launch", rules.options, self._setup.variables, True)
                status, last_errors = self._follow(supervision, crew, callbacks)
        if status != 0:
            raise explain_failure(status, last_errors, crew.outcomes, False, is_elastic=True)
        if not crew.results:
            raise RankError("every worker left the job before the function returned")
        return [crew.results.get(rank) for rank in range(max(rules.least, max(crew.results) + 1))]

    def _follow(self, supervision: Supervision, crew: Crew, callbacks: list[Callback]) -> Ended:
        news = supervision.actor.poll.remote(_DISCOVERY_SECONDS)
        next_discovery = time.monotonic() + _DISCOVERY_SECONDS
        while True:
            awaited = [news, *crew.awaited()]
            ray.wait(awaited)
            ready = set(ray.wait(awaited, num_returns=len(awaited), timeout=0)[0])
            crew.advance(ready)
            if time.monotonic() >= next_discovery:
                self._discover(supervision, crew)
                next_discovery = time.monotonic() + _DISCOVERY_SECONDS
            if news not in ready:
                continue
            for event in supervision.fetch(news):
                if isinstance(event, Arrived):
                    crew.hire(event)
                elif isinstance(event, Left):
                    crew.dismiss(event.proxy)
                elif isinstance(event, Logged):
                    entry = pickle.loads(event.pickled)
                    for callback in callbacks:
                        callback(entry)
                elif isinstance(event, Unreachable):
                    self._finder.warn_once(event.message)
                else:
                    return Ended(*event)
            news = supervision.actor.poll.remote(_DISCOVERY_SECONDS)

    def _discover(self, supervision: Supervision, crew: Crew) -> None:
        try:
            slots = self._finder.find_slots()
        except Exception as error:
            return self._finder.warn_once(f"the discovery failed; its last list holds: {error!r}")
        supervision.call("offer", crew.limit(slots))
        return crew.crash(self._finder.find_victims())
