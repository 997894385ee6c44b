"""Helpers that programs import from Horovod's module of this name."""

import tensorflow as tf

_executing_eagerly = tf.executing_eagerly
