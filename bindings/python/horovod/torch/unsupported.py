"""Tells a script that it uses a part of Horovod's interface that this package lacks."""

from typing import NoReturn

_NAMES = {
    "SyncBatchNorm",
    "add_process_set",
    "alltoall",
    "alltoall_async",
    "elastic",
    "grouped_allgather",
    "grouped_allgather_async",
    "grouped_allreduce",
    "grouped_allreduce_",
    "grouped_allreduce_async",
    "grouped_allreduce_async_",
    "grouped_reducescatter",
    "grouped_reducescatter_async",
    "join",
    "reducescatter",
    "reducescatter_async",
    "remove_process_set",
    "sparse_allreduce_async",
    "start_timeline",
    "stop_timeline",
}


def explain_missing_name(name: str) -> NoReturn:
    """Raise AttributeError, so that `hasattr` still tells a script what it can use."""
    if name in _NAMES:
        raise AttributeError(
            f"horovod.torch.{name} is not supported by this version of Roundel; "
            "docs/pytorch.md lists what is"
        )
    raise AttributeError(f"module 'horovod.torch' has no attribute {name!r}")
