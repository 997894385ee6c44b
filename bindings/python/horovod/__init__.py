"""Distributed training with Horovod's interface.

Import the module for your framework, such as `horovod.torch`. This one loads none.
"""

import horovod._native as _native  # Unlike `from`, this names the module if it is missing.
from horovod import _original
from horovod.runner import run

__all__ = ["_native", "run"]
__version__ = _native.version()

_original.warn_if_installed()
