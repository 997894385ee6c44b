"""The Spark job whose tasks hold the ranks' places."""

from __future__ import annotations

import contextlib
import itertools
import threading
from types import TracebackType
from typing import Any, Iterable, Mapping

from horovod.runner import RankError
from horovod.runner.launcher_process import Launcher
from horovod.runner.placement.job import PlacedJob
from horovod.spark.task import Task, serve_as_post

# At the end of a job, agents end just before the launcher does, and tasks just after it.
_PARTING_SECONDS = 3
_job_numbers = itertools.count()


def active_context() -> Any:
    """Return the SparkContext of this process."""
    try:
        from pyspark import SparkContext
    except ImportError as error:
        raise ImportError(f"{error}; run: pip install 'roundel[spark]'") from None
    if SparkContext._active_spark_context is None:
        raise RuntimeError(
            "Could not find an active SparkContext. Create a SparkSession first; "
            "one of Spark Connect has none"
        )
    return SparkContext._active_spark_context


class TaskJob:
    """Runs `count` tasks for as long as its `with` block."""

    def __init__(
        self, context: Any, count: int, interfaces: Iterable[str] | None, is_elastic: bool
    ) -> None:
        from pyspark import InheritableThread

        self._context, self._count, self._is_elastic = context, count, is_elastic
        self._group = f"horovod.spark.run.{next(_job_numbers)}"
        self._changed = threading.Condition()
        self._tasks: dict[str, Task] = {}  # One running attempt of each.
        self._error: Exception | None = None
        self._launcher: Launcher | None = None
        self._is_over = threading.Event()
        # It inherits the caller's pool and priority, and keeps the job group from the caller.
        self._thread = InheritableThread(target=self._run_tasks, daemon=True)
        self.placed = PlacedJob(
            count, interfaces, on_change=self._note_tasks, on_command_end=self._replace_task
        )

    def __enter__(self) -> TaskJob:
        self._thread.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        spark_error, has_all_tasks = self._error, len(self._tasks) == self._count
        self._is_over.set()
        # Otherwise some task has yet to start, and would find nobody.
        is_orderly = error is None and has_all_tasks
        try:
            if not is_orderly:
                self._cancel()
        finally:
            self.placed.close()
        self._thread.join(_PARTING_SECONDS if is_orderly else 0)
        while self._thread.is_alive():  # Cancelling misses a job that is just being submitted.
            self._cancel()
            self._thread.join(0.2)
        if isinstance(error, RankError) and spark_error is not None:
            raise self._failure(spark_error) from spark_error

    def wait_for_tasks(self, count: int, seconds: float) -> dict[str, Task]:
        """Return those that run, by the names of their posts, once there are `count`."""
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._tasks) >= count or self._error,
                min(seconds, threading.TIMEOUT_MAX),
            )
            if self._error is not None:
                raise self._failure(self._error) from self._error
            if len(self._tasks) < count:
                raise TimeoutError(
                    f"Timed out after {seconds:g} s, waiting for Spark tasks to start: "
                    f"{len(self._tasks)} of {count} are running, and all must run at once. Ask "
                    "for fewer processes, give Spark more cores, or raise start_timeout"
                )
            return self._tasks

    def launcher(
        self, options: list[str], variables: Mapping[str, str] | None, **streams: Any
    ) -> Launcher:
        """Return the job's horovodrun, which is stopped if Spark gives up."""
        launcher = self.placed.launcher(options, variables, **streams)
        with self._changed:
            self._launcher = launcher
            if self._error is not None:
                launcher.stop()
        return launcher

    def _run_tasks(self) -> None:
        ticket = self.placed.registry.ticket
        try:
            self._context.setJobGroup(self._group, "Horovod Spark Run", interruptOnCancel=True)
            partitions = self._context.parallelize(range(self._count), self._count)
            partitions.mapPartitions(lambda _: serve_as_post(ticket)).collect()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
                if self._launcher is not None:
                    self._launcher.stop()

    def _note_tasks(self, posts: dict[str, Task]) -> None:
        # With spark.speculation, two attempts may run at once. A rank keeps to the older.
        newest_first = sorted(posts.items(), key=lambda entry: -entry[1].attempt)
        chosen = {task.partition: name for name, task in newest_first}
        with self._changed:
            self._tasks = {chosen[each]: posts[chosen[each]] for each in sorted(chosen)}
            self._changed.notify_all()
        if self._is_elastic:
            self.placed.offer(dict.fromkeys(posts, 1))

    def _replace_task(self, name: str) -> None:
        """The launcher has no more use for that host, but may have for a new attempt."""
        if not self._is_elastic or self._is_over.wait(_PARTING_SECONDS):
            return
        # After the launcher's end, the driver may take long to load the results.
        if self._launcher is not None and not self._launcher.has_ended:
            self.placed.registry.dismiss(name, f"horovodrun has given up on {name}")

    def _cancel(self) -> None:
        with contextlib.suppress(Exception):  # The context may have been stopped.
            self._context.cancelJobGroup(self._group)

    def _failure(self, cause: Exception) -> RankError:
        return RankError(f"Spark ended the job group {self._group}: {cause}")
