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
from horovod.ray.settings import WorkerResources
from horovod.runner import pickling
from horovod.runner.function_job import Outcome

Result = TypeVar("Result")


class BaseHorovodWorker:
    """The class of a worker actor. It holds one rank, and one object of the user's.

    Args:
        world_rank: The initial value of HOROVOD_RANK.
        world_size: The initial value of HOROVOD_SIZE.
    """

    def __init__(self, world_rank: int = 0, world_size: int = 1) -> None:
        self.executable: Any = None
        place = {"RANK": world_rank, "SIZE": world_size, "HOSTNAME": self.node_id()}
        self.update_env_vars({f"HOROVOD_{name}": value for name, value in place.items()})

    def node_id(self) -> str:
        """Return Ray's id of this node, which is unique even if host names are not."""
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
        """Create the object that `execute` passes to a function. Without a class it is None."""
        if executable_cls is not None:
            self.executable = executable_cls(*(executable_args or ()), **(executable_kwargs or {}))

    def execute(self, func: Callable[[Any], Result]) -> Result:
        """Return `func(executable)`."""
        return func(self.executable)

    def set_queue(self, queue: Any) -> None:
        """Have `ray_logger.log` put its entries into `queue`."""
        ray_logger.configure(queue)


class Location(NamedTuple):
    """Where Ray has put a worker."""

    node: str
    pid: int
    gpus: list[str]


class Setup(NamedTuple):
    """What each worker gets before its first function."""

    variables: dict[str, str]
    executable: tuple[Any, ...] = ()  # The arguments of `start_executable`.

    def variables_for(
        self, launched: Mapping[str, str], node: Sequence[Location]
    ) -> dict[str, str]:
        """Return a worker's variables, given its proxy's and its node's workers by local rank.

        Scripts pick their GPU by local rank, and NCCL is faster if it can see the peers' too.
        """
        gpus = ",".join(gpu for place in node for gpu in place.gpus)
        return {**launched, **({"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}), **self.variables}


class Worker(BaseHorovodWorker):
    """Adds the methods that only the executors use."""

    def locate(self) -> Location:
        """Return this worker's location."""
        return Location(self.node_id(), os.getpid(), sorted(map(str, self.get_gpu_ids())))

    def leave(self) -> None:
        """Leave the job and flush the output, which a killed actor has no time to do."""
        life_cycle.shutdown()
        sys.stdout.flush()

    def attempt(self, setup: Setup, func: Callable[[Any], object]) -> tuple[Outcome | None, object]:
        """Run an elastic worker. Return its outcome (None if it was removed), and its result."""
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


def create_worker(per_worker: WorkerResources, strategy: object) -> Any:
    """Return the handle of a new `Worker`, which starts once Ray has room for it."""
    options = {
        "num_cpus": per_worker.cpus,
        "num_gpus": per_worker.gpus,
        "scheduling_strategy": strategy,
    }
    return ray.remote(**options)(Worker).remote()
