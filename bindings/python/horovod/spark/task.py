"""The code that runs on Spark's executors: in a task, and in its rank."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import socket
from pathlib import Path
from typing import Any, Container, NamedTuple, Sequence

from horovod.runner.channel import Address
from horovod.runner.placement import Agent, copy, host_environment
from horovod.runner.util.threads import in_thread

__all__ = ["get_available_devices"]

_DEVICES_VARIABLE = "HOROVOD_SPARK_DEVICES"
# A resource manager may set these for each task or executor. No others are sent to the driver.
_PER_TASK_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SPARK_LOCAL_DIRS")


def get_available_devices() -> list[str]:
    """Return the addresses of the GPUs that Spark gave this rank's task."""
    return list(json.loads(os.environ.get(_DEVICES_VARIABLE, "[]")))


class TaskEnvironment(NamedTuple):
    """What a rank takes from its own task, since another task may run its host's agent."""

    directory: str
    variables: dict[str, str]

    def without(self, other: TaskEnvironment) -> TaskEnvironment:
        """Return a copy without the variables that have the same value in `other`."""
        return self._replace(variables=dict(self.variables.items() - other.variables.items()))


class Task(NamedTuple):
    """What one attempt of a task tells the driver about itself."""

    partition: int
    attempt: int
    name: str  # Its name as one of horovodrun's hosts.
    machine: tuple[str, ...]  # Equal for tasks whose ranks can share memory.
    environment: TaskEnvironment


def run_task(driver: Address) -> list[None]:
    """Report to the driver, and run an agent if it asks for one. This is the body of each task.

    The driver sends the agent's command as a list, and then its input as bytes. A string ends the
    task: it is empty if the job is over, and otherwise the reason for the task to fail.
    """
    task = _describe_task()
    environment = {**host_environment(), **task.environment.variables}
    with contextlib.ExitStack() as stack:
        channel = stack.enter_context(contextlib.closing(driver.connect()))
        channel.send(task)
        while not isinstance(message := channel.receive(), str):
            if isinstance(message, list):
                agent = stack.enter_context(contextlib.closing(Agent(message, environment)))
                in_thread(copy, (agent, channel))
            else:
                with contextlib.suppress(OSError):  # The agent may have exited.
                    agent.send(message)
    if message:
        raise RuntimeError(message)
    return []


def call_in_task_environment(
    environments: Sequence[TaskEnvironment], users_variables: Container[str], call: bytes
) -> Any:
    """Enter the environment of this rank's own task, and then load and call the function.

    The order matters, since unpickling the function imports modules that may read the environment.
    """
    directory, variables = environments[int(os.environ["HOROVOD_RANK"])]
    os.chdir(directory)
    os.environ.update({key: text for key, text in variables.items() if key not in users_variables})
    function, args, kwargs = pickle.loads(call)
    return function(*args, **kwargs)


def _describe_task() -> Task:
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    gpus = context.resources().get("gpu")
    variables = {name: os.environ[name] for name in _PER_TASK_VARIABLES if name in os.environ}
    variables[_DEVICES_VARIABLE] = json.dumps(list(gpus.addresses) if gpus else [])
    partition, attempt = context.partitionId(), context.attemptNumber()
    host_name = re.sub(r"[^\w.-]|^-", "_", socket.gethostname(), flags=re.ASCII)
    name, environment = f"{host_name}-task{partition}.{attempt}", (os.getcwd(), variables)
    return Task(partition, attempt, name, _identify_machine(), TaskEnvironment(*environment))


def _identify_machine() -> tuple[str, ...]:
    marks = [socket.gethostname(), os.environ.get("CONTAINER_ID", "")]  # YARN sets the second.
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt", "pid", "ipc")]
    return tuple(marks)
