"""Distributed training with Horovod's interface.

Import the module for your framework, such as `horovod.torch`. This one loads none.
"""

from horovod import _native
from horovod.runner import run

__all__ = ["run"]
__version__ = _native.version()
