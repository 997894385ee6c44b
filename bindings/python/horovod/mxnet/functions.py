"""The helpers that broadcast parameters and objects."""

from __future__ import annotations

import functools
from typing import Any

import mxnet as mx

from horovod.common.objects import allgather_object, broadcast_object
from horovod.mxnet.arrays import copy, handling_arrays
from horovod.mxnet.collectives import broadcast_

__all__ = ["allgather_object", "broadcast_object", "broadcast_parameters"]


def broadcast_parameters(params: Any, root_rank: int = 0, prefix: str | None = None) -> None:
    """Overwrite parameters with those of `root_rank`. Like `broadcast_`, it does not block.

    A parameter whose initialization is deferred is broadcast when it gets its values.

    Args:
        params: A ParameterDict, or a dict of Parameters or arrays. Ranks match them by their keys.
        root_rank: The rank that sends its values.
        prefix: Put before each key, to form the name of its operation.

    Raises:
        ValueError: `params` has the wrong type, or holds something else. Nothing was sent.
    """
    if not isinstance(params, (dict, mx.gluon.ParameterDict)):
        raise ValueError(f"params must be a dict or a ParameterDict, not {type(params).__name__}")
    for key, value in params.items():
        if not isinstance(value, (mx.gluon.Parameter, mx.nd.NDArray)):
            raise ValueError(
                f"params['{key}'] is no Parameter or array, but {type(value).__name__}"
            )
        if isinstance(value, mx.gluon.Parameter):
            value.list_ctx()  # Raises unless `initialize` has been called.
    for key, value in params.items():
        name = f"{prefix or ''}{key}"
        if isinstance(value, mx.nd.NDArray):
            broadcast_(value, root_rank, name)
        elif value._data is None:
            value._init_impl = functools.partial(_initialize_and_broadcast, value, root_rank, name)
        else:
            _broadcast_parameter(value, root_rank, name)


def _initialize_and_broadcast(parameter: Any, root_rank: int, name: str, *arguments: Any) -> None:
    del parameter._init_impl  # Restores the method of its class.
    parameter._init_impl(*arguments)
    _broadcast_parameter(parameter, root_rank, name)


def _broadcast_parameter(parameter: Any, root_rank: int, name: str) -> None:
    first, *on_other_devices = parameter._data
    broadcast_(first, root_rank, name)
    with handling_arrays():
        for each in on_other_devices:
            copy(first, each)
