"""The older interface to elastic jobs. It says "slot" where `RayExecutor` says "worker"."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Mapping, TypeVar

from horovod.ray import elastic_v2
from horovod.ray.elastic_job import Callback, ElasticJob
from horovod.ray.runner import without_executable
from horovod.ray.settings import (
    ElasticOptions,
    ElasticSettings,
    WorkerResources,
    check_settings,
    check_variables,
)
from horovod.ray.worker import Setup
from horovod.runner.launcher import renamed

__all__ = ["ElasticRayExecutor", "RayHostDiscovery", "TestDiscovery"]

Result = TypeVar("Result")


class RayHostDiscovery(elastic_v2.RayHostDiscovery):
    """Like `elastic_v2.RayHostDiscovery`, with the older names for its arguments."""

    _unit = "slot"

    def __init__(
        self, use_gpu: bool = False, cpus_per_slot: float = 1, gpus_per_slot: int | None = 1
    ) -> None:
        super().__init__(use_gpu, cpus_per_slot, gpus_per_slot)


class TestDiscovery(elastic_v2.TestDiscovery, RayHostDiscovery):
    """Like `elastic_v2.TestDiscovery`, with the older names for its arguments."""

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
        per_worker = use_gpu, cpus_per_slot, gpus_per_slot
        super().__init__(min_hosts, max_hosts, change_frequency_s, *per_worker, verbose, _graceful)


class ElasticRayExecutor:
    """The older interface to an elastic job. It works like a `RayExecutor` with `min_workers`.

    Args:
        settings: A result of `ElasticRayExecutor.create_settings`.
        use_gpu: Give each worker GPUs.
        cpus_per_slot: The CPUs that Ray reserves for each worker.
        gpus_per_slot: The GPUs for each worker. Default: 1.
        env_vars: Environment variables for the workers.
        override_discovery: Use all of Ray's nodes, and not those of `settings.discovery`.
    """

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
        """Return the settings of an elastic job.

        Args:
            min_num_proc: The fewest workers. With fewer, the job waits.
            max_num_proc: The most workers. Default: no limit.
            reset_limit: How often the workers may change. Default: no limit.
            elastic_timeout: How many seconds to wait for `min_num_proc` slots.
            timeout_s: How many seconds the nodes may take to answer.
            ssh_identity_file: Has no effect, since the job needs no SSH.
            nics: The only network interfaces to use between nodes.
            min_np: Deprecated form of `min_num_proc`.
            max_np: Deprecated form of `max_num_proc`.
            **kwargs: Further attributes of the result, such as `discovery` or `cooldown_range`.
        """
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
        self._per_worker = WorkerResources.read(cpus_per_slot, use_gpu, gpus_per_slot, "slot")
        self._setup = Setup(check_variables("env_vars", env_vars))
        self._override_discovery = override_discovery
        self._job: ElasticJob | None = None
        self._read_options()

    def start(self) -> None:
        """Wait until there are `min_num_proc` slots, or raise TimeoutError."""
        elastic = self._read_options()
        self._job = ElasticJob(elastic, self.settings, self._override_discovery, self._setup)

    def run(
        self, worker_fn: Callable[[], Result], callbacks: Iterable[Callback] | None = None
    ) -> list[Result]:
        """Call `worker_fn()` on each worker, as `RayExecutor.run` does."""
        if self._job is None:
            raise RuntimeError("this executor has no workers; call start() first")
        return self._job.run(without_executable(worker_fn), callbacks)

    def _read_options(self) -> ElasticOptions:
        settings = self.settings
        check_settings(settings, ElasticSettings)
        bounds = {"min_num_proc": settings.min_num_proc, "max_num_proc": settings.max_num_proc}
        limits = settings.elastic_timeout, settings.reset_limit, settings.cooldown_range
        return ElasticOptions.read(self._per_worker, bounds, *limits)
