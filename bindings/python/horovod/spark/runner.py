"""`run` and `run_elastic`."""

from __future__ import annotations

import contextlib
import os
from typing import IO, Any, Callable, Iterable, Mapping, TypeVar

from horovod.runner import pickling
from horovod.runner.function_job import run_function
from horovod.runner.launcher import format_options, renamed
from horovod.runner.placement import python_on_host
from horovod.spark.task import Task, TaskEnvironment, call_in_task_environment
from horovod.spark.task_job import TaskJob, active_context

Result = TypeVar("Result")

_TIMEOUT_VARIABLE = "HOROVOD_SPARK_START_TIMEOUT"
_DEFAULT_START_SECONDS = 600


def run(
    fn: Callable[..., Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    start_timeout: float | None = None,
    use_mpi: bool | None = None,
    use_gloo: bool | None = None,
    extra_mpi_args: str | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    executable: str | None = None,
) -> list[Result]:
    """Call `fn(*args, **kwargs)` on one rank for each Spark task, and return the results by rank.

    Args:
        fn: It calls `hvd.init()` itself.
        args: Its arguments.
        kwargs: Its keywords.
        num_proc: How many tasks must run at once. Default: Spark's default parallelism.
        start_timeout: Seconds to wait for them. Default: HOROVOD_SPARK_START_TIMEOUT, or 600.
        use_mpi: Has no effect. Ranks that use mpi4py see the job's world anyway.
        use_gloo: Has no effect.
        extra_mpi_args: Has no effect.
        env: Variables for the ranks, on top of their tasks'.
        stdout: Gets the ranks' tagged output. Default: `sys.stdout`.
        stderr: Likewise.
        verbose: From 2, horovodrun's `--verbose`.
        nics: The only network interfaces to use between hosts.
        prefix_output_with_timestamp: Put the time before each line.
        executable: The ranks' Python. Default: their tasks'.

    Raises:
        ValueError: An argument is wrong.
        TimeoutError: Spark did not run all tasks at once in time.
        RankError: The job failed.
    """
    if use_gloo and use_mpi:
        raise ValueError("give either use_gloo or use_mpi, not both")
    context = active_context()
    count = _count("num_proc", num_proc, context.defaultParallelism)
    seconds = _start_seconds(start_timeout)
    with TaskJob(context, count, nics, is_elastic=False) as job:
        slots, environments = _group_by_host(job.wait_for_tasks(count, seconds))
        options = [f"--num-proc={count}", job.placed.fixed_hosts(slots)]
        options += _output_options(verbose, prefix_output_with_timestamp)
        launcher = job.launcher(options, env, stdout=stdout, stderr=stderr)
        arguments = (
            environments,
            set(env or ()),
            pickling.dumps((fn, tuple(args), dict(kwargs or {}))),
        )
        python = python_on_host(executable)
        results = run_function(launcher, python, (call_in_task_environment, arguments, {}), count)
    return [results[rank] for rank in range(count)]


def run_elastic(
    fn: Callable[..., Result],
    args: Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int | None = None,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    start_timeout: float | None = None,
    elastic_timeout: int | None = None,
    reset_limit: int | None = None,
    env: Mapping[str, str] | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
    verbose: int = 1,
    nics: Iterable[str] | None = None,
    prefix_output_with_timestamp: bool = False,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result | None]:
    """Like `run`, but the job continues when workers die, and when tasks come and go.

    Each attempt of a task is a separate host. The arguments that are not listed are those of `run`.

    Args:
        num_proc: How many tasks must run for the job to start. Default: Spark's default
            parallelism.
        min_num_proc: With fewer workers the job waits. Default: `num_proc`.
        max_num_proc: How many tasks to ask Spark for. Default: `num_proc`.
        elastic_timeout: How many seconds to wait for `min_num_proc` workers. Default: 600.
        reset_limit: How often the workers may change. Default: no limit.
        min_np: Deprecated form of `min_num_proc`.
        max_np: Deprecated form of `max_num_proc`.

    Returns:
        The results by final rank, with None for a rank that was lost after another had finished.
    """
    min_num_proc = renamed("min_np", min_np, "min_num_proc", min_num_proc)
    max_num_proc = renamed("max_np", max_np, "max_num_proc", max_num_proc)
    context = active_context()
    count = _count("num_proc", num_proc, context.defaultParallelism)
    least = _count("min_num_proc", min_num_proc, count)
    most = _count("max_num_proc", max_num_proc, count)
    if not least <= count <= most:
        raise ValueError(
            f"num_proc ({count}) must be from min_num_proc ({least}) to max_num_proc ({most})"
        )
    seconds = _start_seconds(start_timeout)
    values = {
        "--num-proc": count,
        "--min-np": least,
        "--max-np": most,
        "--elastic-timeout": elastic_timeout,
        "--reset-limit": reset_limit,
    }
    options = [*format_options(values), *_output_options(verbose, prefix_output_with_timestamp)]
    with TaskJob(context, most, nics, is_elastic=True) as job:
        job.wait_for_tasks(count, seconds)
        options.append(job.placed.offered_hosts())
        launcher = job.launcher(options, env, stdout=stdout, stderr=stderr)
        call = fn, tuple(args), dict(kwargs or {})
        results = run_function(launcher, python_on_host(), call, count)
    return [results.get(rank) for rank in range(max(least, max(results) + 1))]


def _group_by_host(tasks: list[Task]) -> tuple[dict[str, int], list[TaskEnvironment]]:
    """Return the slots of each host, and the environment of each rank.

    The tasks of one machine form a host. Its first task runs the agent, and gives it its name.
    """
    by_machine: dict[tuple[str, ...], list[Task]] = {}
    for task in sorted(tasks):
        by_machine.setdefault(task.machine, []).append(task)
    slots, environments = {}, []
    for members in by_machine.values():
        slots[members[0].name] = len(members)
        environments += [task.environment.without(members[0].environment) for task in members]
    return slots, environments


def _count(name: str, value: int | None, default: int) -> int:
    if value is None:
        return default
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{name} must be a whole number above 0, not {value!r}")
    return int(value)


def _start_seconds(given: float | None) -> float:
    name = _TIMEOUT_VARIABLE if given is None else "start_timeout"
    value = (os.environ.get(name) or _DEFAULT_START_SECONDS) if given is None else given
    with contextlib.suppress(TypeError, ValueError):
        if float(value) > 0:
            return float(value)
    raise ValueError(f"{name} must be a number of seconds above 0, not {value!r}")


def _output_options(verbose: int, has_timestamps: bool) -> list[str]:
    switches = {"--verbose": (verbose or 0) >= 2, "--prefix-output-with-timestamp": has_timestamps}
    return [name for name, is_on in switches.items() if is_on]
