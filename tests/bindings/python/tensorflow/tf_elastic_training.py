"""A worker of an elastic job that starts with 2, loses one in a step, and grows to 3."""

import os
import signal
import sys

import numpy as np
import tensorflow as tf
from elastic_job import is_first_time, resize, tell
from tf_network import Network, batch_of

import horovod.tensorflow as hvd

STEPS = 6


def descend(variables, gradients):
    """It squares each slice by itself, as Keras 3's optimizers do."""
    for variable, gradient in zip(variables, gradients):
        if isinstance(gradient, tf.IndexedSlices):
            variable.scatter_sub(tf.IndexedSlices(gradient.values**2, gradient.indices))
        variable.assign_sub(0.1 * tf.convert_to_tensor(gradient))


def main(mode):
    hvd.init()
    network = Network(seed=os.getpid() if hvd.rank() else 0)

    @tf.function(autograph=False, jit_compile=mode == "xla")
    def step(*batch):
        with tf.GradientTape() as tape:
            loss = network.loss(*batch)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, network.variables)
        descend(network.variables, gradients)

    @hvd.elastic.run
    def train(state):
        while len(state.sizes) < STEPS:
            if len(state.sizes) == 4:
                resize(state, 3, "localhost:3")
            if len(state.sizes) == 2 and is_first_time(f"spoil{hvd.rank()}") and hvd.size() == 2:
                network.variables[1].assign_add(np.ones((3, 4)))
                if hvd.rank() == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            step(*batch_of(len(state.sizes)))
            state.sizes.append(hvd.size())
            state.commit()
        weights = [each.numpy().tolist() for each in network.variables]
        tell((state.sizes, weights, step.experimental_get_tracing_count()))

    train(hvd.elastic.TensorFlowState(network.variables, sizes=[]))


if __name__ == "__main__":
    main(sys.argv[1])
