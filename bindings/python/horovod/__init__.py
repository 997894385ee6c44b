"""Distributed training with Horovod's interface.

Import the module for your framework, such as `horovod.torch`. Importing `horovod` itself loads no
framework.
"""

# Unlike `from ... import`, this form names the module in the error if it is missing.
import horovod._native as _native
from horovod import _original
from horovod.runner import run

__all__ = ["_native", "run"]
__version__ = _native.version()

_original.warn_if_installed()
