"""The "hvd" backend of torch.distributed. Its code is imported when the first group is made."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from packaging.version import Version

NAME = "hvd"
_OLDEST_PYTORCH = (2, 16)
_PYTORCH = Version(torch.__version__).release


def register() -> None:
    """Register the backend's name. `import horovod.torch` and PyTorch's entry point call this."""
    if not dist.is_available() or hasattr(dist.Backend, NAME.upper()):
        return
    devices: dict[str, Any] = {"devices": ["cpu", "cuda"]} if _PYTORCH >= (2, 1) else {}
    dist.Backend.register_backend(NAME, _create, extended_api=True, **devices)


def _create(request: Any, _options: object) -> Any:
    if _PYTORCH < _OLDEST_PYTORCH:
        raise RuntimeError(
            f"The backend '{NAME}' needs PyTorch {'.'.join(map(str, _OLDEST_PYTORCH))} or later, "
            f"and this is {torch.__version__}. Upgrade it, or use 'gloo' or 'nccl'"
        )
    from horovod.torch.distributed.groups import create_group

    return create_group(request)
