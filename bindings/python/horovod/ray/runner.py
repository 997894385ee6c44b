"""`RayExecutor`."""

from __future__ import annotations

import functools
from typing import Any, Callable, Iterable, Mapping, TypeVar

import ray

from horovod.ray.arguments import check_callable, check_count, check_variables
from horovod.ray.demand import Demand
from horovod.ray.elastic_job import Callback, ElasticJob
from horovod.ray.elastic_rules import Rules
from horovod.ray.settings import Settings, check_settings
from horovod.ray.static_job import StaticJob, gather
from horovod.ray.static_placement import Shape
from horovod.ray.worker import Setup

Result = TypeVar("Result")


class RayExecutor:
    """A job whose ranks are actors of Ray. Give one of `num_workers`, `num_hosts`, `min_workers`.

    Args:
        settings: From `create_settings`.
        num_workers: So many workers, on as few nodes as possible.
        num_hosts: So many nodes.
        num_workers_per_host: The workers on each of those.
        cpus_per_worker: What Ray sets aside for each.
        use_gpu: Give each worker GPUs.
        gpus_per_worker: How many. Default: 1.
        use_current_placement_group: In a task or actor that has a placement group, use that.
        min_workers: Makes the job elastic. With fewer workers it waits.
        max_workers: The most workers of an elastic job.
        reset_limit: How often its workers may change.
        cooldown_range: The least and most seconds for which a host stays blacklisted.
        elastic_timeout: How many seconds it waits for `min_workers` slots.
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
        """Return `Settings` with these attributes."""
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
        self._plan: Shape | Rules
        demand = Demand.read(cpus_per_worker, use_gpu, gpus_per_worker, "worker")
        if max_workers is not None and min_workers is None:
            raise ValueError("max_workers needs min_workers, which makes the job elastic")
        if min_workers is not None:
            if num_workers is not None:
                raise ValueError("give min_workers for an elastic job or num_workers, not both")
            bounds = {"min_workers": min_workers, "max_workers": max_workers}
            self._plan = Rules.read(demand, bounds, elastic_timeout, reset_limit, cooldown_range)
        elif (num_workers is None) == (num_hosts is None):
            raise ValueError("give exactly one of num_workers, num_hosts and min_workers")
        elif num_hosts is None:
            count = check_count("num_workers", num_workers)
            self._plan = Shape(demand, count, 1, "PACK", use_current_placement_group)
        else:
            hosts = check_count("num_hosts", num_hosts)
            each = check_count("num_workers_per_host", num_workers_per_host)
            self._plan = Shape(demand, hosts, each, "STRICT_SPREAD", use_current_placement_group)

    def start(
        self,
        executable_cls: Callable[..., object] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
        extra_env_vars: Mapping[str, object] | None = None,
    ) -> None:
        """Start the workers, or for an elastic job wait until there is room for them.

        Each gets the variables, and makes `executable_cls(*executable_args, **executable_kwargs)`.
        It is left to the user's code to call `hvd.init()`.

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
        if isinstance(self._plan, Shape):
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
