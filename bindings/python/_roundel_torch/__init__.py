"""Makes the backend "hvd" known to torch.distributed, and carries out `--torch-backend hvd`.

PyTorch imports this module at the end of its own import. So it is outside the package `horovod`,
which it imports only when the first group is made.
"""

from __future__ import annotations

import atexit
import functools
import os
from typing import Any

import torch
import torch.distributed as dist

NAME = "hvd"
_VARIABLE = "HOROVOD_TORCH_BACKEND"
_REPLACED = {"gloo", "nccl", "undefined"}  # The last is what a script gets that names none.


def load() -> None:
    """Do all that importing PyTorch should do."""
    register()
    if os.environ.get(_VARIABLE) == NAME and dist.is_available():
        _replace_other_backends()


def register() -> None:
    """Register the backend's name, unless that has been done."""
    if not dist.is_available() or hasattr(dist.Backend, NAME.upper()):
        return
    knows_devices = hasattr(dist.Backend, "backend_capability")
    devices: dict[str, Any] = {"devices": ["cpu", "cuda"]} if knows_devices else {}
    dist.Backend.register_backend(NAME, _create, extended_api=True, **devices)


def _create(request: Any, _options: object) -> Any:
    from packaging.version import Version

    if Version(torch.__version__).release < (2, 6):
        raise RuntimeError(
            f"The backend '{NAME}' needs PyTorch 2.6 or later, and this is {torch.__version__}. "
            "Upgrade it, or use 'gloo' or 'nccl'"
        )
    from horovod.torch.distributed.groups import create_group

    return create_group(request)


def _replace_other_backends() -> None:
    """Wrap the one function through which `init_process_group` and `new_group` make a group."""
    c10d: Any = dist.distributed_c10d
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def make_ours(size: int, rank: int, ranks: Any, backend: str, *rest: Any, **named: Any) -> Any:
        if not {each.split(":")[-1] for each in backend.split(",")} <= _REPLACED:
            return make_group(size, rank, ranks, backend, *rest, **named)
        # A process that this rank starts later cannot be the same rank again, so it keeps Gloo.
        is_first = os.environ.pop(_VARIABLE, None) is not None
        group, store = make_group(size, rank, ranks, NAME, *rest, **named)
        if is_first and size > 1:
            from horovod.torch.distributed.groups import warn_if_unused

            atexit.register(warn_if_unused)
        if store is not None:
            # Scripts branch on `get_backend()`, and often refuse a name that they do not know.
            c10d._world.pg_map[group] = backend, store
        return group, store

    c10d._new_process_group_helper = make_ours
