"""Draws a loop of the user's own, and compares it with a plain optimizer on NumPy's gradients.

The loss is `sum(pull * weight**2) / 2` over the weights that a rank uses in a step.
"""

import dataclasses
import warnings

import numpy as np
from keras_stack import IS_KERAS_2, hvd, hvd_tf, keras, tf
from keras_training import assert_close, draw_optimizer, make_optimizer, reports, values_of

from horovod.common.objects import allgather_object

WEIGHTS, STEPS, LIMIT = 3, 6, 0.75


@dataclasses.dataclass(frozen=True)
class Loop:
    seed: int
    optimizer: tuple
    is_summed: bool
    passes: int
    # "optimizer", "tape", "both", or "logged": a distributed tape whose result is not applied.
    reducer: str
    clips: bool  # What the tape returns.
    drops_none: bool
    is_compiled: bool
    uses: tuple  # For each step and rank, the weights that have a gradient.


def draw_loop(random, size, backend, has_xla):
    def some():
        return (0, *sorted(random.sample(range(1, WEIGHTS), random.randint(0, WEIGHTS - 1))))

    is_tensorflow = backend == "tensorflow"
    reducer = random.choice(
        ["optimizer", "tape", "both", "logged"] if is_tensorflow else ["optimizer"]
    )
    differs = random.random() < 0.5
    uses = [[some() for _ in range(size)] if differs else [some()] * size for _ in range(STEPS)]
    return Loop(
        seed=random.randrange(2**16),
        optimizer=draw_optimizer(random),
        is_summed=random.random() < 0.5,
        passes=1 if reducer == "tape" else random.choice([1, 1, 2, 3]),
        reducer=reducer,
        clips=random.random() < 0.5,
        drops_none=not IS_KERAS_2 and random.random() < 0.3,
        is_compiled=is_tensorflow and random.random() < 0.4,
        uses=tuple(map(tuple, uses)),
    )


def start(program):
    values = np.random.default_rng(program.seed).normal(size=(WEIGHTS, 2, 2)).astype("float32")
    weights = [(tf.Variable if IS_KERAS_2 else keras.Variable)(each) for each in values]
    optimizer = make_optimizer(*program.optimizer)
    if hasattr(optimizer, "build"):
        optimizer.build(weights)
    else:
        optimizer._create_all_weights(weights)
    return weights, optimizer


def pull_of(program, step, rank):
    random = np.random.default_rng([program.seed, step, rank])
    return random.uniform(0.2, 1, (WEIGHTS, 2, 2)).astype("float32")


def tensor(value):
    return tf.constant(value) if IS_KERAS_2 else keras.ops.convert_to_tensor(value)


def loop_alone(program):
    weights, optimizer = start(program)
    limit, sums = LIMIT if program.clips else np.inf, {}
    clips_after_reducing = program.reducer in ("tape", "both")
    for step, uses in enumerate(program.uses):
        for at in set().union(*uses):
            users = [rank for rank, used in enumerate(uses) if at in used]
            own = np.array(
                [pull_of(program, step, each)[at] * weights[at].numpy() for each in users]
            )
            own = own if clips_after_reducing else own.clip(-limit, limit)
            total = own.sum(0) / (1 if program.is_summed else len(uses))
            sums[at] = sums.get(at, 0) + (
                total.clip(-limit, limit) if clips_after_reducing else total
            )
        if (step + 1) % program.passes == 0:
            optimizer.apply_gradients([(tensor(sums[at]), weights[at]) for at in sorted(sums)])
            sums = {}
        elif IS_KERAS_2:  # Its bias correction counts every pass, as in Horovod.
            optimizer.iterations.assign_add(1)
    return values_of(weights)


def check_loop(program):
    warnings.simplefilter("ignore", UserWarning)
    weights, optimizer = start(program)
    op = hvd.Sum if program.is_summed else hvd.Average
    if program.reducer != "tape":
        optimizer = hvd.DistributedOptimizer(
            optimizer, op=op, backward_passes_per_step=program.passes
        )

    def differentiate(pull, used, is_distributed):
        if keras.backend.backend() != "tensorflow":
            own = [tensor(each.numpy()) for each in weights]
            return [pull[at] * own[at] if at in used else None for at in range(WEIGHTS)]
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(pull[at] * weights[at] * weights[at]) / 2 for at in used)
        tape = hvd_tf.DistributedGradientTape(tape, op=op) if is_distributed else tape
        return tape.gradient(loss, weights)

    def step(pull, used):
        gradients = differentiate(pull, used, program.reducer != "optimizer")
        if program.reducer == "logged":
            gradients = differentiate(pull, used, False)
        if program.clips:
            clip = tf.clip_by_value if IS_KERAS_2 else keras.ops.clip
            gradients = [each if each is None else clip(each, -LIMIT, LIMIT) for each in gradients]
        pairs = zip(gradients, weights)
        optimizer.apply_gradients(
            [pair for pair in pairs if pair[0] is not None or not program.drops_none]
        )

    run = tf.function(step, autograph=False) if program.is_compiled else step
    refusal = None
    with reports() as texts:
        try:
            for index, uses in enumerate(program.uses):
                run(tensor(pull_of(program, index, hvd.rank())), uses[hvd.rank()])
        except Exception as error:
            if "have gradients for different variables" not in str(error):
                raise
            refusal = index
    assert texts == []
    assert len(set(allgather_object(refusal))) == 1
    if refusal is not None:  # Only a graph may refuse, and only ranks that differ.
        assert program.is_compiled
        assert len(set(program.uses[refusal])) > 1
        return
    assert_close(values_of(weights), loop_alone(program), 1e-4)
