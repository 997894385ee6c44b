"""A linear model, its data, and its training in NumPy."""

import contextlib
import warnings
from unittest import mock

import numpy as np
from keras_stack import IS_KERAS_2, KERAS_VERSION, hvd, keras

from horovod import _native
from horovod.common.objects import allgather_object

STEPS, RANKS, ROWS, FEATURES = 6, 2, 4, 3
RATE, MOMENTUM = 0.125, 0.5

_random = np.random.default_rng(0)
X = _random.normal(size=(STEPS, RANKS, ROWS, FEATURES)).astype("float32")
Y = _random.normal(size=(STEPS, RANKS, ROWS, 1)).astype("float32")


def initial_weights(seed=0):
    random = np.random.default_rng([1, seed])
    return [random.normal(size=shape).astype("float32") for shape in ((FEATURES, 1), (1,))]


def make_model(optimizer=None, seed=0, **options):
    inputs = keras.Input((FEATURES,))
    model = keras.Model(inputs, keras.layers.Dense(1)(inputs))
    model.set_weights(initial_weights(seed))
    if optimizer is not None:
        model.compile(optimizer, keras.losses.MeanSquaredError(), **options)
    return model


def sgd():
    return keras.optimizers.SGD(RATE, momentum=MOMENTUM)


def draw_optimizer(random):
    """Returns the arguments of `make_optimizer`."""
    name = random.choice(["SGD", "Adam", "Adagrad", "RMSprop"])
    options = {"momentum": 0.5} if name == "SGD" else {"epsilon": 1e-3}
    is_legacy = IS_KERAS_2 and (KERAS_VERSION < (2, 11) or random.random() < 0.5)
    if not is_legacy and random.random() < 0.5:
        options["weight_decay"] = 0.25
    if random.random() < 0.3:
        options["global_clipnorm"] = 0.5
    return name, options, is_legacy


def make_optimizer(name, options, is_legacy):
    module = keras.optimizers.legacy if is_legacy and KERAS_VERSION >= (2, 11) else keras.optimizers
    return getattr(module, name)(0.05, **options)


def rows(data):
    return data.reshape(-1, data.shape[-1])


def fit(model, *callbacks, steps=slice(None), x=X, **options):
    """Trains on this rank's share of the batches."""
    share = rows(x[steps, hvd.rank()]), rows(Y[steps, hvd.rank()])
    return model.fit(*share, ROWS, verbose=0, shuffle=False, callbacks=list(callbacks), **options)


def fit_alone(model, passes=1):
    """Trains on the combined batches of all ranks, and of so many steps."""
    model.fit(rows(X), rows(Y), passes * RANKS * ROWS, verbose=0, shuffle=False)
    return model.get_weights()


def broadcasting(root_rank=0, **options):
    return hvd.callbacks.BroadcastGlobalVariablesCallback(root_rank, **options)


def gradients_of(weights, x, y):
    """Of the mean squared error."""
    x, y = rows(x), rows(y)
    slope = 2 * (x @ weights[0] + weights[1] - y) / len(x)
    return [x.T @ slope, slope.sum(0)]


def descend(steps=range(STEPS), factor=1, ranks=slice(None), rates=None, momenta=None, seed=0):
    """The weights after `sgd` on the combined batches. A step is an index, or a slice, of X."""
    weights, velocities = initial_weights(seed), [0, 0]
    for count, step in enumerate(steps):
        rate = RATE if rates is None else rates[count]
        momentum = MOMENTUM if momenta is None else momenta[count]
        gradients = gradients_of(weights, X[step, ranks], Y[step, ranks])
        velocities = [momentum * v - rate * factor * g for v, g in zip(velocities, gradients)]
        weights = [w + v for w, v in zip(weights, velocities)]
    return weights


IN_PAIRS = [slice(start, start + 2) for start in range(0, STEPS, 2)]


def assert_close(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for each, wanted in zip(actual, expected):
        np.testing.assert_allclose(each, wanted, rtol=tolerance, atol=tolerance)


def assert_trained(model, expected, tolerance=1e-5):
    """The weights are as expected, and have the same bits on all ranks."""
    weights = model.get_weights()
    of_ranks = allgather_object(weights)
    assert_close(weights, expected, tolerance)
    assert_close(of_ranks[0], of_ranks[-1], tolerance=0)


def values_of(variables):
    return [variable.numpy() for variable in variables]


def own_path(folder, name):
    return str(folder / f"rank{hvd.rank()}-{name}")


@contextlib.contextmanager
def our_warnings():
    """Gives a list that, afterwards, holds the texts of the RuntimeWarnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is RuntimeWarning]


@contextlib.contextmanager
def reports():
    """Gives a list that, afterwards, holds what any rank has reported to the launcher."""
    own, texts = [], []
    with mock.patch.object(_native, "warn_once", lambda _, text: own.append(text)):
        yield texts
    texts += [text for each in allgather_object(own) for text in each]


@contextlib.contextmanager
def mixed_float16():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy("float32")


class CountingCompressor:
    """Counts the tensors that are prepared for a reduction."""

    count = 0

    def compress(self, tensor):
        self.count += 1
        return tensor, None

    def decompress(self, tensor, context):
        return tensor
