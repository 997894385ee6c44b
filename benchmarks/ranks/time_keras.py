"""A rank that times Keras steps by turns: alone, with Roundel, and with a tf.distribute strategy.

Usage: time_keras.py <samples> <model>:<steps per sample>...

All ranks step at once, also when they are "alone". A step is the `train_step` that `fit` calls.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import time
from typing import Any, Callable

import keras
import numpy as np
import tensorflow as tf
from python_ranks import report_added, take_turns

import horovod.keras as hvd
from horovod.common.objects import allgather_object

BATCH = 64


def build(name: str) -> Any:
    """Return one of the models of time_training.py."""
    keras.utils.set_random_seed(0)
    layers = keras.layers
    if name == "mlp":
        hidden = [layers.Dense(2304, activation="relu") for _ in range(3)]
        return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])
    features = [
        layer
        for width in (10, 20)
        for layer in (layers.Conv2D(width, 5, activation="relu"), layers.MaxPool2D())
    ]
    head = layers.Flatten(), layers.Dense(50, activation="relu"), layers.Dense(10)
    return keras.Sequential([keras.Input((28, 28, 1)), *features, *head])


class Trainer:
    def __init__(self, name: str, wrap: Callable[[Any], Any], strategy: Any = None) -> None:
        with strategy.scope() if strategy else contextlib.nullcontext():
            self.model = build(name)
            optimizer = wrap(keras.optimizers.SGD(0.001, momentum=0.5))
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            self.model.compile(optimizer, loss)
            optimizer.build(self.model.trainable_variables)
        random = np.random.default_rng(hvd.rank())
        inputs = random.normal(size=(BATCH, *self.model.input_shape[1:])).astype("float32")
        self.batch = tf.constant(inputs), tf.constant(random.integers(10, size=BATCH))

        def step(batch: Any) -> None:
            (strategy or tf.distribute.get_strategy()).run(self.model.train_step, (batch,))

        self.step = tf.function(step, autograph=False)

    def time_steps(self, steps: int) -> float:
        allgather_object(None)
        start = time.perf_counter()
        for _ in range(steps):
            self.step(self.batch)
        return float(max(allgather_object((time.perf_counter() - start) / steps)))

    def weights(self) -> Any:
        return np.concatenate([each.ravel() for each in self.model.get_weights()])


def join_strategy() -> Any:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        addresses = allgather_object(f"127.0.0.1:{probe.getsockname()[1]}")
    task = {"type": "worker", "index": hvd.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def measure(case: str, samples: int, strategy: Any) -> None:
    name, steps = case.split(":")
    trainers = {
        "alone": Trainer(name, lambda plain: plain),
        "hvd": Trainer(name, hvd.DistributedOptimizer),
        "strategy": Trainer(name, lambda plain: plain, strategy),
    }
    seconds = take_turns(trainers, samples, lambda trainer: trainer.time_steps(int(steps)))
    if not np.allclose(trainers["hvd"].weights(), trainers["strategy"].weights(), atol=1e-4):
        sys.exit(f"the weights differ from the strategy's for {case}")
    report_added(hvd.rank(), case, seconds, "MultiWorkerMirroredStrategy")


def main() -> None:
    samples, *cases = sys.argv[1:]
    hvd.init()
    strategy = join_strategy()
    for case in cases:
        measure(case, int(samples), strategy)


if __name__ == "__main__":
    main()
