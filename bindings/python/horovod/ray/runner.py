"""`RayExecutor`, which runs functions on a job of Ray actors."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Mapping, TypeVar

import ray

from horovod.ray.elastic_job import Callback, ElasticJob
from horovod.ray.settings import (
    ElasticOptions,
    Settings,
    WorkerResources,
    check_callable,
    check_count,
    check_settings,
    check_variables,
)
from horovod.ray.static_job import GroupShape, StaticJob, gather
from horovod.ray.train_job import TrainJob
from horovod.ray.worker import Setup

Result = TypeVar("Result")

Coordinator = TrainJob  # Ray Train imports it from here, by this name.


class RayExecutor:
    """A job whose ranks are Ray actors. Give one of `num_workers`, `num_hosts` and `min_workers`.

    Args:
        settings: A result of `create_settings`.
        num_workers: The number of workers, which are placed on as few nodes as possible.
        num_hosts: The number of nodes.
        num_workers_per_host: The number of workers on each of the `num_hosts` nodes.
        cpus_per_worker: The CPUs that Ray reserves for each worker.
        use_gpu: Give each worker GPUs.
        gpus_per_worker: The GPUs for each worker. Default: 1.
        use_current_placement_group: In a task or actor that has a placement group, use that group.
        min_workers: Makes the job elastic. With fewer workers it waits.
        max_workers: The most workers of an elastic job. Default: no limit.
        reset_limit: How often the workers of an elastic job may change. Default: no limit.
        cooldown_range: The least and most seconds for which a host stays blacklisted. Default:
            forever.
        elastic_timeout: How many seconds to wait for `min_workers` slots.
        override_discovery: Use all of Ray's nodes, and not those of `settings.discovery`.
    """

    @classmethod
    def create_settings(
        cls,
        timeout_s: float = 30,
        ssh_identity_file: str | None = None,
        ssh_str: str | None = None,
        placement_group_timeout_s: float = 100,
        nics: Iterable[str] | None = None,
    ) -> Settings:
        """Return the settings for an executor. `Settings` describes the arguments."""
        return Settings(timeout_s, ssh_identity_file, ssh_str, placement_group_timeout_s, nics)

    def __init__(
        self,
        settings: Settings,
        num_workers: int | None = None,
        num_hosts: int | None = None,
        num_workers_per_host: int = 1,
        cpus_per_worker: float = 1,
        use_gpu: bool = False,
        gpus_per_worker: int | None = None,
        use_current_placement_group: bool = True,
        min_workers: int | None = None,
        max_workers: int | None = None,
        reset_limit: int | None = None,
        cooldown_range: tuple[int, int] | None = None,
        elastic_timeout: float = 600,
        override_discovery: bool = True,
    ) -> None:
        check_settings(settings)
        self.settings = settings
        self._override_discovery = override_discovery
        self._job: StaticJob | ElasticJob | None = None
        self._plan: GroupShape | ElasticOptions
        per_worker = WorkerResources.read(cpus_per_worker, use_gpu, gpus_per_worker, "worker")
        if max_workers is not None and min_workers is None:
            raise ValueError("max_workers needs min_workers, which makes the job elastic")
        if min_workers is not None:
            if num_workers is not None:
                raise ValueError("give min_workers for an elastic job or num_workers, not both")
            bounds = {"min_workers": min_workers, "max_workers": max_workers}
            self._plan = ElasticOptions.read(
                per_worker, bounds, elastic_timeout, reset_limit, cooldown_range
            )
        elif (num_workers is None) == (num_hosts is None):
            raise ValueError("give exactly one of num_workers, num_hosts and min_workers")
        elif num_hosts is None:
            count = check_count("num_workers", num_workers)
            self._plan = GroupShape(per_worker, count, 1, "PACK", use_current_placement_group)
        else:
            hosts = check_count("num_hosts", num_hosts)
            each = check_count("num_workers_per_host", num_workers_per_host)
            self._plan = GroupShape(
                per_worker, hosts, each, "STRICT_SPREAD", use_current_placement_group
            )

    def start(
        self,
        executable_cls: Callable[..., object] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Start the workers, or for an elastic job wait until there is room for them.

        Your own code calls `hvd.init()` on the workers.

        Args:
            executable_cls: A class of which each worker makes one instance, its *executable*.
            executable_args: Positional arguments for that class.
            executable_kwargs: Keyword arguments for that class.
            extra_env_vars: Environment variables for the workers.

        Raises:
            TimeoutError: Ray has no room, or a node does not answer. Nothing is left running.
        """
        if self._job is not None:
            raise RuntimeError("this executor has been started already; call shutdown() first")
        check_settings(self.settings)
        if executable_cls is not None:
            check_callable("executable_cls", executable_cls)
        executable = executable_cls, list(executable_args or ()), dict(executable_kwargs or {})
        setup = Setup(check_variables("extra_env_vars", extra_env_vars), executable)
        if isinstance(self._plan, GroupShape):
            self._job = StaticJob(self._plan, self.settings, setup)
        else:
            self._job = ElasticJob(self._plan, self.settings, self._override_discovery, setup)

    def execute(
        self, fn: Callable[[Any], Result], callbacks: Iterable[Callback] | None = None
    ) -> list[Result]:
        """Call `fn(executable)` on every worker, and return the results by rank.

        In an elastic job each of `callbacks` gets all that is passed to `ray_logger.log`, and a
        failure is a RankError. In a static one, the first failure is raised as `ray.get` does.
        """
        check_callable("fn", fn)
        job = self._started()
        return job.run(fn, callbacks) if isinstance(job, ElasticJob) else gather(job.submit(fn))

    def run(
        self,
        fn: Callable[..., Result],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        callbacks: Iterable[Callback] | None = None,
    ) -> list[Result]:
        """Like `execute`, but call `fn(*args, **kwargs)`."""
        return self.execute(without_executable(fn, args, kwargs), callbacks)

    def run_remote(
        self,
        fn: Callable[..., object],
        args: Iterable[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Like `run`, but return ObjectRefs at once. Only for a static job."""
        return self._static("run_remote").submit(without_executable(fn, args, kwargs))

    def execute_single(self, fn: Callable[[Any], Result]) -> Result:
        """Return `fn(executable)` of rank 0. Only for a static job."""
        check_callable("fn", fn)
        result: Result = ray.get(self._static("execute_single").workers[0].execute.remote(fn))
        return result

    def shutdown(self) -> None:
        """End the workers, and free their placement group unless it was the caller's."""
        job, self._job = self._job, None
        if isinstance(job, StaticJob) and ray.is_initialized():
            job.close()

    def _started(self) -> StaticJob | ElasticJob:
        if self._job is None:
            raise RuntimeError("this executor has no workers; call start() first")
        return self._job

    def _static(self, method: str) -> StaticJob:
        job = self._started()
        if isinstance(job, ElasticJob):
            raise NotImplementedError(
                f"an elastic job has no {method}, since its workers change; use run or execute"
            )
        return job


def without_executable(
    fn: Callable[..., Result],
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Callable[[Any], Result]:
    """Return a function for `execute` that calls `fn(*args, **kwargs)`."""
    check_callable("fn", fn)
    call = functools.partial(fn, *(() if args is None else args), **(kwargs or {}))
    return lambda _: call()
