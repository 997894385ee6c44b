"""Runs a job in Ray's actors. Ray places them, horovodrun supervises them, and nothing uses SSH."""

try:
    import ray  # noqa: F401
except ImportError as error:
    raise ImportError(f"{error}; run: pip install 'roundel[ray]'") from None

from horovod.ray.elastic import ElasticRayExecutor
from horovod.ray.runner import RayExecutor
from horovod.ray.worker import BaseHorovodWorker

__all__ = ["BaseHorovodWorker", "ElasticRayExecutor", "RayExecutor"]
