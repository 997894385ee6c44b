"""Pickles a function so that its tracebacks still name its file."""

from __future__ import annotations

import io
import marshal
import sys
import types
from typing import Any

import cloudpickle

from horovod.runner.channel import PICKLE_PROTOCOL


def dumps(value: object) -> bytes:
    """Like `cloudpickle.dumps`, whose newer versions rename every file to "<dynamic-code>"."""
    file = io.BytesIO()
    _Pickler(file, PICKLE_PROTOCOL).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.CloudPickler):  # type: ignore[misc]
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, types.CodeType):
            return _load_code, (marshal.dumps(value), sys.version_info[:2])
        return super().reducer_override(value)


def _load_code(data: bytes, version: tuple[int, int]) -> Any:
    if version != sys.version_info[:2]:  # Its byte code could crash this interpreter.
        theirs, ours = (f"{major}.{minor}" for major, minor in (version, sys.version_info[:2]))
        raise RuntimeError(
            f"a function from Python {theirs} cannot run in Python {ours}; "
            "use one version, or import the function from a module"
        )
    return marshal.loads(data)
