"""The driver's side of a Spark job whose tasks run horovodrun's agents."""

from __future__ import annotations

import contextlib
import itertools
import queue
import threading
from types import TracebackType
from typing import Any, Iterable, Mapping

from horovod.runner import RankError
from horovod.runner.channel import Channel, Server
from horovod.runner.launcher import Launcher
from horovod.runner.placement import PlacedJob, relay
from horovod.spark.task import Task, run_task

# At the end of a job, the agents exit just before the launcher does, and the tasks just after it.
_EXIT_SECONDS = 3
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


class _RunningTask:
    """The driver's end of `run_task`. It is also the `Stream` of the task's agent."""

    def __init__(self, task: Task, channel: Channel) -> None:
        self.task, self.send = task, channel.send
        self.output: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.receive = self.output.get

    def dismiss(self, reason: str) -> None:
        """End the task. It fails with the reason, unless that is empty."""
        with contextlib.suppress(OSError):
            self.send(reason)


class TaskJob:
    """Runs `count` Spark tasks for the duration of its `with` block.

    Spark has no way to talk to a running task, so each task connects to the driver.
    """

    def __init__(
        self, context: Any, count: int, interfaces: Iterable[str] | None, is_elastic: bool
    ) -> None:
        from pyspark import InheritableThread

        self._context, self._count, self._is_elastic = context, count, is_elastic
        self._group = f"horovod.spark.run.{next(_job_numbers)}"
        self._changed = threading.Condition()
        self._running: dict[str, _RunningTask] = {}  # By the name of the task's host.
        self._error: Exception | None = None
        self._launcher: Launcher | None = None
        self._is_over = threading.Event()
        # This thread inherits the caller's pool and priority, but has its own job group.
        self._thread = InheritableThread(target=self._run_tasks, daemon=True)
        with contextlib.ExitStack() as undo:
            self.placed = undo.enter_context(PlacedJob(self._run_agent, interfaces))
            self._server = Server(self._serve_task, self.placed.addresses)
            undo.callback(self._server.close)
            self._resources = undo.pop_all()

    def __enter__(self) -> TaskJob:
        self._thread.start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._changed:
            self._is_over.set()
            spark_error, running = self._error, list(self._running.values())
            # A task that has yet to start would find no driver, so then the job must be cancelled.
            is_orderly = error is None and len(self._oldest_attempts()) == self._count
        with self._resources:
            if not is_orderly:
                self._cancel()
            for each in running:
                each.dismiss("")
        self._thread.join(_EXIT_SECONDS if is_orderly else 0)
        while self._thread.is_alive():  # Cancelling misses a job that is just being submitted.
            self._cancel()
            self._thread.join(0.2)
        if isinstance(error, RankError) and spark_error is not None:
            raise self._failure(spark_error) from spark_error

    def wait_for_tasks(self, count: int, seconds: float) -> list[Task]:
        """Wait until `count` tasks run, and return one attempt of each."""
        with self._changed:
            self._changed.wait_for(
                lambda: len(self._oldest_attempts()) >= count or self._error,
                min(seconds, threading.TIMEOUT_MAX),
            )
            if self._error is not None:
                raise self._failure(self._error) from self._error
            if len(tasks := self._oldest_attempts()) < count:
                raise TimeoutError(
                    f"Timed out after {seconds:g} s, waiting for Spark tasks to start: "
                    f"{len(tasks)} of {count} are running, and all must run at once. Ask "
                    "for fewer processes, give Spark more cores, or raise start_timeout"
                )
            return tasks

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
        address = self._server.address
        try:
            self._context.setJobGroup(self._group, "Horovod Spark Run", interruptOnCancel=True)
            partitions = self._context.parallelize(range(self._count), self._count)
            partitions.mapPartitions(lambda _: run_task(address)).collect()
        except Exception as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
                if self._launcher is not None:
                    self._launcher.stop()

    def _serve_task(self, channel: Channel, task: Task) -> None:
        running = _RunningTask(task, channel)
        with self._changed:
            if self._is_over.is_set():
                return running.dismiss("")
            if replaced := self._running.pop(task.name, None):
                replaced.dismiss(f"another task has the name {task.name} now")
            self._running[task.name] = running
            self._announce_tasks()
        with contextlib.suppress(OSError):
            while True:
                running.output.put(channel.receive())
        with self._changed:
            if self._running.get(task.name) is running:
                del self._running[task.name]
                self._announce_tasks()
        return running.output.put(b"")

    def _announce_tasks(self) -> None:
        self._changed.notify_all()
        if self._is_elastic and not self._is_over.is_set():
            self.placed.offer(dict.fromkeys(self._running, 1))

    def _oldest_attempts(self) -> list[Task]:
        # With spark.speculation, two attempts of a task may run at once.
        newest_first = sorted((each.task for each in self._running.values()), reverse=True)
        return list({task.partition: task for task in newest_first}.values())

    def _run_agent(self, host: str, command: list[str], shell: Channel) -> None:
        if (running := self._running.get(host)) is None:
            return
        running.send(command)
        relay(shell, running)
        # If horovodrun gives up on a host while the job goes on, fail its task, so that Spark
        # starts another attempt. After the job, the driver may take long to load the results.
        if not self._is_elastic or self._is_over.wait(_EXIT_SECONDS):
            return
        if self._launcher is not None and not self._launcher.has_ended:
            running.dismiss(f"horovodrun has given up on {host}")

    def _cancel(self) -> None:
        with contextlib.suppress(Exception):  # The context may have been stopped.
            self._context.cancelJobGroup(self._group)

    def _failure(self, cause: Exception) -> RankError:
        return RankError(f"Spark ended the job group {self._group}: {cause}")
