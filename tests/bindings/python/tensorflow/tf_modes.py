"""Runs the same TensorFlow code eagerly, in tf.function, compiled, or in a session."""

import contextlib

import numpy as np
import tensorflow as tf

import horovod.tensorflow as hvd

QUIET = {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_ENABLE_ONEDNN_OPTS": "0", "CUDA_VISIBLE_DEVICES": ""}
v1 = tf.compat.v1


@contextlib.contextmanager
def new_session():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def evaluate(mode, build):
    """What `build` returns, as NumPy arrays."""
    if mode == "session":
        with new_session() as session:
            outputs = build()
            session.run(v1.global_variables_initializer())
            return session.run(outputs)
    if mode != "eager":
        build = tf.function(build, autograph=False, jit_compile=mode == "xla")
    return tf.nest.map_structure(lambda each: each.numpy(), build())


def gradients_of(mode, function, inputs, incoming):
    """The gradients of `function`'s outputs, weighed by `incoming`, for the list `inputs`."""

    def build():
        tensors = list(map(tf.constant, inputs))
        weights = list(map(tf.constant, incoming))
        if mode == "session":
            return tf.gradients(function(*tensors), tensors, weights)
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            outputs = tf.nest.flatten(function(*tensors))
        return tape.gradient(outputs, tensors, weights)

    return evaluate(mode, build)


def sample(rank, shape=(2, 3), salt=0):
    """The same values for the same arguments, on whichever rank."""
    return np.random.RandomState(100 * salt + rank).uniform(0.5, 2, shape)


def samples(shape=(2, 3), salt=0):
    return np.stack([sample(rank, shape, salt) for rank in range(hvd.size())])


def ops_of(graph):
    """Our nodes, also those in its functions."""
    definition = graph.as_graph_def()
    inner = (node for function in definition.library.function for node in function.node_def)
    return [node for node in (*definition.node, *inner) if node.op.startswith("Horovod")]


@contextlib.contextmanager
def registered(ranks):
    process_set = hvd.add_process_set(ranks)
    yield process_set
    hvd.remove_process_set(process_set)


def adasum(a, b):
    ab = np.sum(a * b)
    return (1 - ab / (2 * np.sum(a * a))) * a + (1 - ab / (2 * np.sum(b * b))) * b
