"""What runs on Spark's executors: in a task, and in its rank."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import socket
from pathlib import Path
from typing import Any, Container, NamedTuple, Sequence

from horovod.runner.placement import post
from horovod.runner.ticket import Ticket

__all__ = ["get_available_devices"]

_DEVICES_VARIABLE = "HOROVOD_SPARK_DEVICES"
# What a resource manager may set for each task or executor. The others stay on the executor.
_OWN_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SPARK_LOCAL_DIRS")


def get_available_devices() -> list[str]:
    """Return the addresses of the GPUs that Spark gave this rank's task."""
    return list(json.loads(os.environ.get(_DEVICES_VARIABLE, "[]")))


class Setting(NamedTuple):
    """What a rank takes from its own task, where another task runs its host's agent."""

    directory: str
    variables: dict[str, str]

    def beyond(self, other: Setting) -> Setting:
        """Return it without the variables that `other` has too."""
        return self._replace(variables=dict(self.variables.items() - other.variables.items()))


class Task(NamedTuple):
    """What the driver knows of one attempt."""

    partition: int
    attempt: int
    host: tuple[str, ...]  # Equal for tasks whose ranks can share memory.
    setting: Setting


def serve_as_post(ticket: Ticket) -> list[None]:
    """Be a task's body. It yields no rows."""
    from pyspark import TaskContext

    context = TaskContext.get()
    assert context is not None
    gpus = context.resources().get("gpu")
    devices = {_DEVICES_VARIABLE: json.dumps(list(gpus.addresses) if gpus else [])}
    variables = {name: os.environ[name] for name in _OWN_VARIABLES if name in os.environ}
    setting = Setting(os.getcwd(), {**variables, **devices})
    task = Task(context.partitionId(), context.attemptNumber(), _identify_host(), setting)
    host_name = re.sub(r"[^\w.-]|^-", "_", socket.gethostname(), flags=re.ASCII)
    post.serve(ticket, f"{host_name}-task{task.partition}.{task.attempt}", task, devices)
    return []


def call_as_task(settings: Sequence[Setting], users_variables: Container[str], call: bytes) -> Any:
    """Load and call the function in the setting of this rank's own task, which imports may read."""
    directory, variables = settings[int(os.environ["HOROVOD_RANK"])]
    os.chdir(directory)
    os.environ.update({key: text for key, text in variables.items() if key not in users_variables})
    function, args, kwargs = pickle.loads(call)
    return function(*args, **kwargs)


def _identify_host() -> tuple[str, ...]:
    marks = [socket.gethostname(), os.environ.get("CONTAINER_ID", "")]  # The second is YARN's.
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        marks += [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt", "pid", "ipc")]
    return tuple(marks)
