"""The driver's end of a `Coordinator`."""

from __future__ import annotations

import contextlib
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from horovod.ray.coordinator import Coordinator
from horovod.ray.events import Logged
from horovod.runner import RankError, pickling

_THREADS = 4  # One waits in `poll`.
_CLOSING_SECONDS = 30


class Supervision:
    """Starts the coordinator at once, and on the driver's node, which the job needs anyway."""

    def __init__(self) -> None:
        # With a soft affinity, Ray puts an actor that takes no resources on a random node.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        options = {"num_cpus": 0, "max_concurrency": _THREADS, "scheduling_strategy": here}
        self.actor = ray.remote(**options)(Coordinator).remote()

    def call(self, method: str, *args: object) -> Any:
        """Call a method of the coordinator, and wait for it."""
        return self.fetch(getattr(self.actor, method).remote(*args))

    @staticmethod
    def fetch(reference: Any) -> Any:
        """Return the coordinator's answer, or raise its exception as that was."""
        try:
            return ray.get(reference)
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            raise RankError(f"the actor that runs horovodrun is lost: {error}") from error

    def put(self, entry: object) -> None:
        """Be the queue of a worker's `ray_logger`. It waits, so that the job's end loses none."""
        self.call("report", Logged(pickling.dumps(entry)))

    def close(self, is_orderly: bool = False) -> None:
        """End horovodrun and all that it has started."""
        with contextlib.suppress(RayError):
            ray.get(self.actor.close.remote(is_orderly), timeout=_CLOSING_SECONDS)
        ray.kill(self.actor)
