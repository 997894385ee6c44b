"""The job of Ray Train's `HorovodTrainer`, whose actors Ray Train starts and ends itself.

As for `RayExecutor`, a horovodrun serves the rendezvous and makes the job's secret. Ray Train
copies the variables of its proxies into the actors. It does not tell us the actors' process ids,
so no proxy watches one: the rendezvous server notices a death by the rank's connection.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import ray

from horovod.ray.coordinator import CoordinatorClient
from horovod.ray.settings import check_amount
from horovod.ray.static_job import launch_proxies

_RANK_VARIABLES = ("HOROVOD_RANK", "RANK", "ROLE_RANK")


class TrainJob:
    """Call `register` for each worker, and then the two other methods in their order.

    The job lasts as long as this object, because Ray Train calls nothing at the end.

    Args:
        settings: Has `nics` and `timeout_s`, as Ray Train's `HorovodConfig` does.
    """

    def __init__(self, settings: Any) -> None:
        check_amount("timeout_s", settings.timeout_s)
        self.settings = settings
        self._node_of_rank: dict[int, str] = {}
        self._name_of_node: dict[str, str] = {}
        self._variables: dict[int, dict[str, str]] = {}

    @property
    def hostnames(self) -> list[str]:
        """The host name of each node. Several nodes may have the same one."""
        return list(self._name_of_node.values())

    def register(self, hostname: str, node_id: str, world_rank: int) -> None:
        """Record on which node the worker with this rank runs."""
        self._node_of_rank[world_rank] = node_id
        self._name_of_node[node_id] = hostname

    def finalize_registration(self) -> dict[int, dict[str, str]]:
        """Start the job, and return each worker's environment variables by its rank.

        Raises:
            TimeoutError: A node does not answer. Nothing is left running.
            RankError: A node cannot run horovodrun's agent.
        """
        ranks = sorted(self._node_of_rank)
        if not ranks or ranks != list(range(len(ranks))):
            raise ValueError(f"register every rank from 0 up, and not only {ranks}")
        ranks_of_node: dict[str, list[int]] = {}
        for rank in ranks:
            ranks_of_node.setdefault(self._node_of_rank[rank], []).append(rank)
        slots = {node: len(members) for node, members in ranks_of_node.items()}
        coordinator = CoordinatorClient()
        try:
            coordinator.call("open", self.settings.nics)
            proxies = launch_proxies(coordinator, slots, {}, self.settings.timeout_s)
        except BaseException:
            coordinator.close()
            raise
        weakref.finalize(self, _end, coordinator)
        # horovodrun numbers the ranks node by node, but an old Ray Train may alternate between
        # nodes. Its numbers count, since it shards the data by them.
        for rank, proxy in zip(itertools.chain(*ranks_of_node.values()), proxies):
            own = {name: str(rank) for name in _RANK_VARIABLES if name in proxy.variables}
            self._variables[rank] = {**proxy.variables, **own}
        return dict(self._variables)

    def establish_rendezvous(self) -> dict[str, str]:
        """Return the variables that all workers have in common, among them the job's secret."""
        if not self._variables:
            raise RuntimeError("the job has not started; call finalize_registration() first")
        first, *others = (each.items() for each in self._variables.values())
        return dict(set(first).intersection(*others))


def _end(coordinator: CoordinatorClient) -> None:
    if ray.is_initialized():  # Otherwise the call would start a new Ray.
        coordinator.close(is_orderly=True)
