"""The older interface to elastic jobs, which says slot where the newer says worker."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, TypeVar

from horovod.ray import elastic_v2
from horovod.ray.arguments import check_variables
from horovod.ray.demand import Demand
from horovod.ray.elastic_job import Callback, ElasticJob
from horovod.ray.elastic_rules import Rules
from horovod.ray.runner import without_executable
from horovod.ray.settings import ElasticSettings, check_settings
from horovod.ray.worker import Setup
from horovod.runner.deprecation import renamed

__all__ = ["ElasticRayExecutor", "RayHostDiscovery", "TestDiscovery"]

Result = TypeVar("Result")


class RayHostDiscovery(elastic_v2.RayHostDiscovery):
    """As in `elastic_v2`."""

    _unit = "slot"

    def __init__(
        self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: int | None = 1
    ) -> None:
        super().__init__(use_gpu, cpus_per_slot, gpus_per_slot)


class TestDiscovery(elastic_v2.TestDiscovery, RayHostDiscovery):
    """As in `elastic_v2`."""

    def __init__(
        self,
        min_hosts: int,
        max_hosts: int,
        change_frequency_s: float,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: int | None = 1,
        verbose: bool = True,
        _graceful: bool = True,
    ) -> None:
        demand = use_gpu, cpus_per_slot, gpus_per_slot
        super().__init__(min_hosts, max_hosts, change_frequency_s, *demand, verbose, _graceful)


class ElasticRayExecutor:
    """Like a `RayExecutor` with `min_workers`, whose `extra_env_vars` are `env_vars` here."""

    @staticmethod
    def create_settings(
        min_num_proc: int = 1,
        max_num_proc: int | None = None,
        reset_limit: int | None = None,
        elastic_timeout: float = 600,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        nics: Iterable[str] | None = None,
        min_np: int | None = None,
        max_np: int | None = None,
        **kwargs: Any,
    ) -> ElasticSettings:
        """Return `ElasticSettings` with these attributes, and with any other that is given."""
        settings = ElasticSettings(
            min_num_proc=renamed("min_np", min_np, "min_num_proc", min_num_proc),
            max_num_proc=renamed("max_np", max_np, "max_num_proc", max_num_proc),
            reset_limit=reset_limit,
            elastic_timeout=elastic_timeout,
            timeout_s=timeout_s,
            ssh_identity_file=ssh_identity_file,
            nics=nics,
        )
        vars(settings).update(kwargs)
        return settings

    def __init__(
        self,
        settings: ElasticSettings,
        use_gpu: bool = False,
        cpus_per_slot: float = 1,
        gpus_per_slot: int | None = None,
        env_vars: Mapping[str, object] | None = None,
        override_discovery: bool = True,
    ) -> None:
        self.settings = settings
        self._demand = Demand.read(cpus_per_slot, use_gpu, gpus_per_slot, "slot")
        self._setup = Setup(check_variables("env_vars", env_vars))
        self._override_discovery = override_discovery
        self._job: ElasticJob | None = None
        self._read_rules()

    def start(self) -> None:
        """Wait until there are `min_num_proc` slots, or raise TimeoutError."""
        rules = self._read_rules()
        self._job = ElasticJob(rules, self.settings, self._override_discovery, self._setup)

    def run(
        self, worker_fn: Callable[[], Result], callbacks: Iterable[Callback] | None = None
    ) -> list[Result]:
        """Call `worker_fn()` on each worker, as `RayExecutor.run` does."""
        if self._job is None:
            raise RuntimeError("this executor has no workers; call start() first")
        return self._job.run(without_executable(worker_fn), callbacks)

    def _read_rules(self) -> Rules:
        settings = self.settings
        check_settings(settings, ElasticSettings)
        bounds = {"min_num_proc": settings.min_num_proc, "max_num_proc": settings.max_num_proc}
        limits = settings.elastic_timeout, settings.reset_limit, settings.cooldown_range
        return Rules.read(self._demand, bounds, *limits)
