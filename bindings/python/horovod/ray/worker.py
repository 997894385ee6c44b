"""The actors in which the ranks run."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import traceback
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence, TypeVar

import ray

from horovod.common import life_cycle
from horovod.common.exceptions import RemovedFromJob
from horovod.ray import ray_logger
from horovod.ray.demand import Demand
from horovod.runner import pickling
from horovod.runner.call_server import Outcome

Result = TypeVar("Result")


class BaseHorovodWorker:
    """The body of an actor that holds one rank, and one object of the user's."""

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        self.executable: Any = None
        place = {"RANK": world_rank, "SIZE": world_size, "HOSTNAME": self.node_id()}
        self.update_env_vars({f"HOROVOD_{name}": value for name, value in place.items()})

    def node_id(self) -> str:
        """Return Ray's name for this node, which is unique where host names are not."""
        return str(ray.get_runtime_context().get_node_id())

    def hostname(self) -> str:
        """Return the operating system's name for this node."""
        return socket.gethostname()

    def get_gpu_ids(self) -> list[Any]:
        """Return the GPUs that Ray gave this actor."""
        return list(ray.get_gpu_ids())

    def update_env_vars(self, env_vars: Mapping[str, object]) -> None:
        """Set these variables in this process."""
        os.environ.update({name: str(value) for name, value in env_vars.items()})

    def env_vars(self) -> dict[str, str]:
        """Return this process's variables."""
        return dict(os.environ)

    def start_executable(
        self,
        executable_cls: Callable[..., object] | None = None,
        executable_args: Iterable[Any] | None = None,
        executable_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Make the object that `execute` passes on. Without a class, that is None."""
        if executable_cls is not None:
            self.executable = executable_cls(*(executable_args or ()), **(executable_kwargs or {}))

    def execute(self, func: Callable[[Any], Result]) -> Result:
        """Return `func(executable)`."""
        return func(self.executable)

    def set_queue(self, queue: Any) -> None:
        """Have `ray_logger.log` put its entries there."""
        ray_logger.configure(queue)


class Place(NamedTuple):
    """Where Ray has put a worker."""

    node: str
    pid: int
    gpus: list[str]


class Setup(NamedTuple):
    """What each worker gets before its first function."""

    variables: dict[str, str]
    executable: tuple[Any, ...] = ()  # The arguments of `start_executable`.

    def variables_for(self, launched: Mapping[str, str], node: Sequence[Place]) -> dict[str, str]:
        """Return all of a worker's, given horovodrun's and its node's workers by local rank.

        Scripts pick their GPU by local rank, and NCCL is faster if it can see the peers' too.
        """
        gpus = ",".join(gpu for place in node for gpu in place.gpus)
        return {**launched, **({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}), **self.variables}


class Worker(BaseHorovodWorker):
    """Has what the executors need beyond the public methods."""

    def locate(self) -> Place:
        """Say where this is."""
        return Place(self.node_id(), os.getpid(), sorted(map(str, self.get_gpu_ids())))

    def leave(self) -> None:
        """Do what a rank does at its exit, for which a killed actor gets no time."""
        life_cycle.shutdown()
        sys.stdout.flush()

    def attempt(self, setup: Setup, func: Callable[[Any], object]) -> tuple[Outcome | None, object]:
        """Be an elastic worker. Return how it ended, or None if it was let go, and its result."""
        result, pickled, trace = None, b"", ""
        try:
            self.start_executable(*setup.executable)
            result = self.execute(func)
        except RemovedFromJob:
            return None, None
        except (Exception, SystemExit) as error:
            trace = traceback.format_exc()
            print(trace, end="", file=sys.stderr)
            with contextlib.suppress(Exception):
                pickled = pickling.dumps(error)
        finally:
            self.leave()
        rank = life_cycle.last_elastic_rank()
        rank = int(os.environ["HOROVOD_RANK"]) if rank is None else rank
        return Outcome(rank, pickled, trace), result


def create_worker(demand: Demand, strategy: object) -> Any:
    """Return the handle of a new `Worker`, which starts once Ray has room for it."""
    options = {"num_cpus": demand.cpus, "num_gpus": demand.gpus, "scheduling_strategy": strategy}
    return ray.remote(**options)(Worker).remote()
