"""Elastic training. This is the same as `horovod.keras.elastic`."""

from horovod.keras.elastic import *  # noqa: F403
from horovod.keras.elastic import __all__ as __all__
