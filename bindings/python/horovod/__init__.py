"""Distributed training with Horovod's interface.

Import the module for your framework, such as `horovod.torch`. This one loads none.
"""

from horovod import _native

__version__ = _native.version()
