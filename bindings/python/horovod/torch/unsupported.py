"""Tells a script that it uses a part of Horovod's interface that this package lacks."""

from typing import NoReturn

_NAMES = {"elastic"}


def explain_missing_name(name: str) -> NoReturn:
    """Raise AttributeError, so that `hasattr` still tells a script what it can use."""
    if name in _NAMES:
        raise AttributeError(
            f"horovod.torch.{name} is not supported by this version of Roundel; "
            "docs/pytorch.md lists what is"
        )
    raise AttributeError(f"module 'horovod.torch' has no attribute {name!r}")
