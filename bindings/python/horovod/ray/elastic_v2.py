"""Host discovery for an elastic `RayExecutor`."""

from __future__ import annotations

import collections
import logging
import random
import time
from typing import Any, Iterable, Mapping

import ray

from horovod.ray.settings import WorkerResources, check_count

__all__ = ["RayHostDiscovery", "TestDiscovery"]
_NAMES = ("NodeID", "NodeManagerAddress", "NodeManagerHostname")
_logger = logging.getLogger("horovod.ray")


class RayHostDiscovery:
    """Lists every live node, with as many slots as its CPUs and GPUs allow, in use or not.

    Args:
        use_gpu: Whether each worker needs GPUs.
        cpus_per_worker: The CPUs of one slot.
        gpus_per_worker: The GPUs of one slot, with `use_gpu`.
    """

    _unit = "worker"

    def __init__(
        self, use_gpu: bool = False, cpus_per_worker: float = 1, gpus_per_worker: int | None = 1
    ) -> None:
        gpus = gpus_per_worker if use_gpu else None
        self._per_worker = WorkerResources.read(cpus_per_worker, use_gpu, gpus, self._unit)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Return each node's slots, by its address, or by its id if the address is shared."""
        nodes = named_nodes()
        slots = {name: self._per_worker.slots_in(node["Resources"]) for name, node in nodes.items()}
        return {name: count for name, count in slots.items() if count}


class TestDiscovery(RayHostDiscovery):
    """Adds or removes a random node now and then, to test a script's recovery.

    It lists from `min_hosts` to `max_hosts` nodes, as far as there are so many, and makes a change
    every `change_frequency_s` seconds. With `verbose` it prints each change. The workers of a
    removed node leave at their next commit, or with `_graceful=False` are killed at once. The other
    arguments are those of `RayHostDiscovery`.
    """

    __test__ = False  # Keeps pytest from collecting it.

    def __init__(
        self,
        min_hosts: int,
        max_hosts: int,
        change_frequency_s: float,
        use_gpu: bool = False,
        cpus_per_worker: float = 1,
        gpus_per_worker: int | None = 1,
        verbose: bool = True,
        _graceful: bool = True,
    ) -> None:
        RayHostDiscovery.__init__(self, use_gpu, cpus_per_worker, gpus_per_worker)
        self._least = check_count("min_hosts", min_hosts, least=0)
        self._most = check_count("max_hosts", max_hosts, least=max(1, self._least))
        self._period, self._is_verbose, self._is_graceful = change_frequency_s, verbose, _graceful
        self._hidden: set[str] = set()
        self._last_change: float | None = None

    @property
    def crashed_hosts(self) -> set[str]:
        """The hosts on which the executor should kill the workers."""
        return set() if self._is_graceful else set(self._hidden)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Return the slots of the nodes that are not removed."""
        slots, now = super().find_available_hosts_and_slots(), time.monotonic()
        self._hidden &= slots.keys()
        before = len(slots) - len(self._hidden)
        most = min(self._most, len(slots))
        least = min(self._least, most)
        count = max(least, min(before, most))
        if self._last_change is None:
            self._last_change = now
        elif count == before and now - self._last_change >= self._period:
            self._last_change = now
            choices = [each for each in (count - 1, count + 1) if least <= each <= most]
            count = random.choice(choices or [count])
        pool = self._hidden if count > before else slots.keys() - self._hidden
        for name in random.sample(sorted(pool), abs(count - before)):
            self._hidden ^= {name}
            if self._is_verbose:
                print(f"TestDiscovery {'adds' if count > before else 'removes'} the host {name}")
        return {name: each for name, each in slots.items() if name not in self._hidden}


def named_nodes() -> dict[str, Any]:
    """Return Ray's live nodes by their addresses, or by their ids where several share one."""
    ray.get_runtime_context()  # Connects to Ray if needed, which `ray.nodes` does not do.
    nodes = [node for node in ray.nodes() if node["Alive"]]
    counts = collections.Counter(node["NodeManagerAddress"] for node in nodes)
    return {
        node["NodeManagerAddress" if counts[node["NodeManagerAddress"]] == 1 else "NodeID"]: node
        for node in nodes
    }


class NodeFinder:
    """Calls a discovery object, and translates its host names to node ids."""

    def __init__(self, discovery: Any) -> None:
        if not hasattr(discovery, "find_available_hosts_and_slots"):
            raise ValueError(
                "override_discovery=False needs a settings.discovery with the method "
                f"find_available_hosts_and_slots, not {discovery!r}"
            )
        self._discovery = discovery
        self._warnings: set[str] = set()

    def find_slots(self) -> dict[str, int]:
        """Return the slots of each node that has any."""
        found = self._discovery.find_available_hosts_and_slots()
        if not isinstance(found, Mapping):
            raise ValueError(f"the discovery must return {{host: slots}}, not {found!r}")
        slots = {name: check_count(f"the slots of {name}", n, least=0) for name, n in found.items()}
        return {node: slots[name] for name, node in self._identify(slots).items() if slots[name]}

    def find_crashed_nodes(self) -> set[str]:
        """Return the nodes on which a `TestDiscovery` wants the workers to die."""
        return set(self._identify(getattr(self._discovery, "crashed_hosts", ())).values())

    def warn_once(self, message: str) -> None:
        """Log a warning, unless it was logged before. The hosts are listed every second."""
        if message not in self._warnings:
            self._warnings.add(message)
            _logger.warning("%s", message)

    def _identify(self, names: Iterable[str]) -> dict[str, str]:
        meanings = collections.defaultdict(set)
        for node in named_nodes().values() if names else ():
            for key in _NAMES:
                meanings[node[key]].add(node["NodeID"])
        ids = {}
        for name in names:
            if len(meanings[name]) == 1:
                (ids[name],) = meanings[name]
            else:
                count = len(meanings[name])
                self.warn_once(f"skipping the host {name!r}, which fits {count} live nodes of Ray")
        return ids
