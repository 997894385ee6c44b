"""Ray's live nodes, and the names by which a discovery object knows them."""

from __future__ import annotations

import collections
import logging
from typing import Any, Iterable, Mapping

import ray

from horovod.ray.arguments import check_count

_NAMES = ("NodeID", "NodeManagerAddress", "NodeManagerHostname")
_logger = logging.getLogger("horovod.ray")


def named_nodes() -> dict[str, Any]:
    """Return them by their addresses, or by their ids where several have one address."""
    ray.get_runtime_context()  # Connects if need be, as most of Ray's calls do, but not the next.
    nodes = [node for node in ray.nodes() if node["Alive"]]
    counts = collections.Counter(node["NodeManagerAddress"] for node in nodes)
    return {
        node["NodeManagerAddress" if counts[node["NodeManagerAddress"]] == 1 else "NodeID"]: node
        for node in nodes
    }


class NodeFinder:
    """Asks a discovery object, and gives its answers by node id."""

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

    def find_victims(self) -> set[str]:
        """Return the nodes on which a `TestDiscovery` wants the workers to die."""
        return set(self._identify(getattr(self._discovery, "crashed_hosts", ())).values())

    def warn_once(self, message: str) -> None:
        """The hosts are listed every second, and so would be what is wrong with them."""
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
