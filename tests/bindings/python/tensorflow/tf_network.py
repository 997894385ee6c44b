"""A small network in float64 with an embedding, whose gradient is sparse, and its data."""

import numpy as np
import tensorflow as tf

import horovod.tensorflow as hvd


class Network:
    def __init__(self, seed=0, **options):
        random = np.random.RandomState(seed)
        shapes = {"table": (6, 3), "kernel": (3, 4), "bias": (4,), "head": (4, 1)}
        self.variables = [
            tf.compat.v1.Variable(random.normal(size=shape), name=name, **options)
            for name, shape in shapes.items()
        ]

    def loss(self, words, targets):
        table, kernel, bias, head = self.variables
        hidden = tf.tanh(tf.matmul(tf.gather(table, words), kernel) + bias)
        return tf.reduce_mean((tf.matmul(hidden, head) - targets) ** 2)


def batch_of(step, rank=None):
    random = np.random.RandomState(10 * step + (hvd.rank() if rank is None else rank))
    return random.randint(6, size=4), random.normal(size=(4, 1))


def combined_batch(*steps):
    batches = [batch_of(step, rank) for step in steps for rank in range(hvd.size())]
    return tuple(map(np.concatenate, zip(*batches)))
