"""Draws a call of `fit`, and compares it with plain Keras on the combined batches."""

import dataclasses
import warnings

import numpy as np
from keras_stack import IS_KERAS_2, hvd, keras
from keras_training import assert_close, draw_optimizer, make_optimizer, reports

from horovod.common.objects import allgather_object

ROWS, WORDS = 3, 5


@dataclasses.dataclass(frozen=True)
class Fit:
    seed: int
    layer: str
    optimizer: tuple
    is_summed: bool
    passes: int
    averages_passes: bool
    batches: tuple  # For each rank.
    epochs: int
    execution: str
    callbacks: tuple
    is_resumed: bool  # The root's optimizer has taken a step before it is wrapped.
    forgets_broadcast: bool


def draw_fit(random, size, backend, has_xla):
    passes = random.choice([1, 1, 2, 3])
    longest = passes * random.randint(1, 2) + 2 * passes * (passes == 1)
    batches = [longest] + [
        random.choice([longest, random.randint(1, longest)]) for _ in range(size - 1)
    ]
    random.shuffle(batches)
    executions = ["eager", "default", "default"] + ["xla"] * (backend == "tensorflow" and has_xla)
    callbacks = random.sample(["plateau", "stopping"], random.randint(0, 2))
    callbacks += ["average"] * (bool(callbacks) or random.random() < 0.5) + ["broadcast"]
    random.shuffle(callbacks)
    return Fit(
        seed=random.randrange(2**16),
        layer=random.choice(["dense", "embedding"] if passes == 1 else ["dense"]),
        optimizer=draw_optimizer(random),
        is_summed=random.random() < 0.3,
        passes=passes,
        averages_passes=random.random() < 0.5,
        batches=tuple(batches),
        epochs=random.randint(1, 3),
        execution=random.choice(executions),
        callbacks=tuple(callbacks),
        is_resumed=passes == 1 and random.random() < 0.3,
        forgets_broadcast=min(batches) > 2 and random.random() < 0.15,
    )


def build(program, seed):
    if program.layer == "embedding":
        first = [keras.Input((2,), dtype="int32"), keras.layers.Embedding(WORDS, 2)]
    else:
        first = [keras.Input((2,)), keras.layers.Dense(2, activation="tanh")]
    model = keras.Sequential([*first, keras.layers.Flatten(), keras.layers.Dense(1)])
    random = np.random.default_rng([program.seed, seed])
    model.set_weights([random.normal(size=each.shape) for each in model.get_weights()])
    optimizer = make_optimizer(*program.optimizer)
    if program.is_resumed and seed == 0:
        model.compile(optimizer, "mse", run_eagerly=True)
        model.train_on_batch(*samples(program, 99, ROWS))
    return model, optimizer


def samples(program, source, count):
    random = np.random.default_rng([program.seed, 1, source])
    is_dense = program.layer == "dense"
    x = random.normal(size=(count, 2)) if is_dense else random.integers(WORDS, size=(count, 2))
    return x.astype("float32" if is_dense else "int32"), random.normal(size=(count, 1)).astype("f")


def validation_of(program, rank):
    return samples(program, 50 + rank, 1 + 2 * rank)


def deciders():
    return {
        "plateau": keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5, min_delta=0.3),
        "stopping": keras.callbacks.EarlyStopping(patience=1, min_delta=0.05),
    }


def fit_alone(program):
    """Each batch has all that makes one update. Those that a rank lacks have no weight."""
    size, longest, passes = len(program.batches), max(program.batches), program.passes
    weight = passes * size / (1 if program.is_summed else size) / (passes**program.averages_passes)
    parts = []
    for rank, count in enumerate(program.batches):
        rows = np.arange(longest * ROWS)
        x, y = (each[rows % (count * ROWS)] for each in samples(program, rank, count * ROWS))
        parts.append((x, y, (weight * (rows < count * ROWS)).astype("float32")))
    x, y, weights = (
        np.stack([each.reshape(longest, ROWS, -1) for each in column], 1).reshape(-1, width)
        for column, width in zip(zip(*parts), (2, 1, 1))
    )
    model, optimizer = build(program, 0)
    model.compile(optimizer, "mse", run_eagerly=keras.backend.backend() != "jax")
    callbacks = [each for name, each in deciders().items() if name in program.callbacks]
    if IS_KERAS_2:  # Its bias correction counts the passes that only accumulate, as in Horovod.
        count = keras.callbacks.LambdaCallback()
        count.on_train_batch_begin = lambda *_, **__: optimizer.iterations.assign_add(passes - 1)
        callbacks.append(count)
    shares = [validation_of(program, rank) for rank in range(size)]
    history = model.fit(
        x,
        y,
        size * passes * ROWS,
        program.epochs,
        0,
        callbacks,
        validation_data=tuple(map(np.concatenate, zip(*shares))),
        validation_batch_size=100,
        sample_weight=weights[:, 0],
        shuffle=False,
    )
    return model.get_weights(), history.history["val_loss"]


def check_fit(program):
    warnings.simplefilter("ignore", UserWarning)
    rank = hvd.rank()
    model, plain = build(program, rank)
    optimizer = hvd.DistributedOptimizer(
        plain,
        op=hvd.Sum if program.is_summed else hvd.Average,
        backward_passes_per_step=program.passes,
        average_aggregated_gradients=program.averages_passes,
    )
    execution = {"eager": {"run_eagerly": True}, "xla": {"jit_compile": True}}
    model.compile(optimizer, "mse", **execution.get(program.execution, {}))
    callbacks = {**deciders(), "average": hvd.callbacks.MetricAverageCallback()}
    if not program.forgets_broadcast:
        callbacks["broadcast"] = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    with reports() as texts:
        history = model.fit(
            *samples(program, rank, program.batches[rank] * ROWS),
            ROWS,
            program.epochs,
            0,
            [callbacks[name] for name in program.callbacks if name in callbacks],
            validation_data=validation_of(program, rank),
            shuffle=False,
        )
    if program.forgets_broadcast:
        assert "a forgotten broadcast" in texts[0]
        return
    assert texts == []
    of_ranks = allgather_object(model.get_weights())
    assert_close(of_ranks[0], of_ranks[-1], 0)
    weights, losses = fit_alone(program)
    assert_close(model.get_weights(), weights, 2e-4)
    if "average" in program.callbacks:
        assert_close(history.history["val_loss"], losses, 2e-4)
