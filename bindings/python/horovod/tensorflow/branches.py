"""A conditional for the graphs of sessions, whose variables may be reference variables."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow as tf


def branch(condition: tf.Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Do what `tf.cond` does. Its newer form reads such variables first, and cannot write them."""
    was_new = tf.compat.v1.control_flow_v2_enabled() and not tf.inside_function()
    if was_new:
        tf.compat.v1.disable_control_flow_v2()
    try:
        return tf.compat.v1.cond(condition, if_true, if_false, strict=True)
    finally:
        if was_new:
            tf.compat.v1.enable_control_flow_v2()
