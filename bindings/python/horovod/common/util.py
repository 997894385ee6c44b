"""Helpers that programs import from Horovod's module of this name. None imports a framework.

The `verbose` arguments have no effect. For details, run `horovodrun --check-build --verbose`.
"""

from __future__ import annotations

import contextlib
import functools
import os
from importlib.util import find_spec
from typing import Callable, Iterator, Mapping, TypeVar

from packaging.version import Version

from horovod.common import capabilities

_Result = TypeVar("_Result")


def extension_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Return whether the framework "torch", "tensorflow" or "mxnet" is installed and supported."""
    return ext_base_name in ("torch", "tensorflow", "mxnet") and all(
        find_spec(name) is not None for name in (f"horovod.{ext_base_name}", ext_base_name)
    )


def gpu_available(ext_base_name: str, verbose: bool = False) -> bool:
    """Return whether NCCL and the named framework are both installed. It looks for no GPU."""
    has_backend = capabilities.cuda_built() or capabilities.rocm_built()
    return has_backend and extension_available(ext_base_name)


def gloo_built(verbose: bool = False) -> bool:
    """Return what `hvd.gloo_built` does."""
    return capabilities.gloo_built()


def mpi_built(verbose: bool = False) -> bool:
    """Return what `hvd.mpi_built` does."""
    return capabilities.mpi_built()


def nccl_built(verbose: bool = False) -> int:
    """Return what `hvd.nccl_built` does."""
    return capabilities.nccl_built()


def ddl_built(verbose: bool = False) -> bool:
    """Return what `hvd.ddl_built` does."""
    return capabilities.ddl_built()


def ccl_built(verbose: bool = False) -> bool:
    """Return what `hvd.ccl_built` does."""
    return capabilities.ccl_built()


@contextlib.contextmanager
def env(**kwargs: str | None) -> Iterator[None]:
    """Set environment variables inside a `with` block. A value of None leaves one unchanged."""
    wanted = {name: value for name, value in kwargs.items() if value is not None}
    before = {name: os.environ.get(name) for name in wanted}
    try:
        _assign(wanted)
        yield
    finally:
        _assign(before)


def is_version_greater_equal_than(ver: str, target: str) -> bool:
    """Return whether `ver` is `target` or later. A pre-release comes before its release.

    Raises:
        ValueError: One is not a version string, or `target` does not have three parts.
    """
    for version in (ver, target):
        if not isinstance(version, str):
            raise ValueError(f"Expected a version string, like '2.6.0', not {version!r}")
    if target.count(".") != 2:
        raise ValueError(f"The target version must have three parts, like 2.6.0, not {target!r}")
    return Version(ver) >= Version(target)


def _cache(f: Callable[..., _Result]) -> Callable[..., _Result]:
    """Remember the result of `f` for each set of arguments."""
    return functools.lru_cache(maxsize=None)(f)


def _assign(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
