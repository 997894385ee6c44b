"""Lists the hosts of an elastic `RayExecutor`."""

from __future__ import annotations

import random
import time

from horovod.ray.arguments import check_count
from horovod.ray.demand import Demand
from horovod.ray.nodes import named_nodes

__all__ = ["RayHostDiscovery", "TestDiscovery"]


class RayHostDiscovery:
    """Offers every live node, with as many slots as its CPUs and GPUs allow, used or not."""

    _unit = "worker"

    def __init__(
        self, use_gpu: bool = False, cpus_per_worker: float = 1, gpus_per_worker: int | None = 1
    ) -> None:
        gpus = gpus_per_worker if use_gpu else None
        self._demand = Demand.read(cpus_per_worker, use_gpu, gpus, self._unit)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Return the slots by the nodes' addresses, or by their ids where those are shared."""
        nodes = named_nodes()
        slots = {name: self._demand.slots_in(node["Resources"]) for name, node in nodes.items()}
        return {name: count for name, count in slots.items() if count}


class TestDiscovery(RayHostDiscovery):
    """Hides or shows one node at random every `change_frequency_s`, to try a script's recovery.

    From `min_hosts` to `max_hosts` are shown, as far as there are so many. The workers of a hidden
    node leave at their next commit, or with `_graceful=False` are killed at once.
    """

    __test__ = False  # For pytest.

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
        """Those on which the executor is to kill the workers."""
        return set() if self._is_graceful else set(self._hidden)

    def find_available_hosts_and_slots(self) -> dict[str, int]:
        """Return the slots of the nodes that are shown."""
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
