"""Training on several ranks equals plain MXNet, in one process, on the combined batch."""

import pickle

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from numpy.testing import assert_allclose, assert_array_equal

import horovod.mxnet as hvd

ROWS, STEPS = 4, 3
OPTIMIZERS = {
    "sgd": {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01},
    "adam": {"learning_rate": 0.01, "epsilon": 0.1},  # So that the scale of gradients matters.
}


def make_model(seed=0, ctx=None):
    mx.random.seed(seed)
    model = gluon.nn.HybridSequential(prefix="model_")
    with model.name_scope():
        model.add(gluon.nn.Dense(5, "tanh"), gluon.nn.Dense(2))
    model.initialize(mx.init.Xavier(), ctx=ctx)
    return model


def batch(step, ranks):
    rows = [np.random.RandomState(10 * step + rank).randn(ROWS, 5) for rank in ranks]
    data = mx.nd.array(np.concatenate(rows))
    return data[:, :3], data[:, 3:]


def backward(model, inputs, targets):
    with mx.autograd.record():
        loss = gluon.loss.L2Loss()(model(inputs), targets)
    loss.backward()


def weights_of(model):
    return [each.list_data()[-1].asnumpy() for each in model.collect_params().values()]


def train(make_trainer, ranks):
    model = make_model()
    trainer = make_trainer(model.collect_params())
    for step in range(STEPS):
        backward(model, *batch(step, ranks))
        trainer.step(ROWS * len(ranks))
    return weights_of(model)


def train_alone(name, ranks):
    return train(lambda params: gluon.Trainer(params, name, OPTIMIZERS[name]), ranks)


def assert_same(actual, expected, tolerance=1e-6):
    assert len(actual) == len(expected) > 0
    for each, wanted in zip(actual, expected):
        assert_allclose(each, wanted, atol=tolerance)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "options", [{}, {"num_groups": 3, "gradient_predivide_factor": 4.0}], ids=["plain", "tuned"]
)
class TestEqualsOneProcess:
    def test_trainer(self, on_two_ranks, name, options):
        def make_trainer(params):
            return hvd.DistributedTrainer(params, name, OPTIMIZERS[name], **options)

        assert_same(train(make_trainer, [hvd.rank()]), train_alone(name, [0, 1]))

    def test_optimizer_in_gluons_trainer(self, on_two_ranks, name, options):
        def make_trainer(params):
            plain = mx.optimizer.create(name, **OPTIMIZERS[name])
            return gluon.Trainer(params, hvd.DistributedOptimizer(plain, **options), kvstore=None)

        assert_same(train(make_trainer, [hvd.rank()]), train_alone(name, [0, 1]))

    def test_optimizer_in_a_module(self, on_two_ranks, name, options):
        def fit(wrap, ranks):
            mx.random.seed(0)
            layer = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="layer")
            module = mx.mod.Module(
                mx.sym.LinearRegressionOutput(layer, mx.sym.var("softmax_label"))
            )
            rows = ROWS * len(ranks)
            module.bind([("data", (rows, 3))], [("softmax_label", (rows, 2))])
            module.init_params(mx.init.Xavier())
            plain = mx.optimizer.create(name, rescale_grad=1 / rows, **OPTIMIZERS[name])
            module.init_optimizer(kvstore=None, optimizer=wrap(plain))
            for step in range(STEPS):
                module.forward_backward(mx.io.DataBatch(*([each] for each in batch(step, ranks))))
                module.update()
            return [each.asnumpy() for _, each in sorted(module.get_params()[0].items())]

        distributed = fit(lambda plain: hvd.DistributedOptimizer(plain, **options), [hvd.rank()])
        assert_same(distributed, fit(lambda plain: plain, [0, 1]))


@pytest.mark.parametrize("method", ["update", "update_multi_precision"])
def test_the_optimizer_leaves_sums_and_divides_its_scale(on_three_ranks, method):
    plain = mx.optimizer.SGD(learning_rate=1, rescale_grad=6)
    optimizer = hvd.DistributedOptimizer(plain)
    assert isinstance(optimizer, mx.optimizer.Optimizer)
    assert optimizer.rescale_grad == plain.rescale_grad == 2
    weight, gradient = mx.nd.zeros(1), mx.nd.full(1, hvd.rank() + 1)
    getattr(optimizer, method)(0, weight, gradient, optimizer.create_state(0, weight))
    assert (gradient.asscalar(), weight.asscalar()) == (6, -12)


def test_the_optimizer_reduces_once_in_mixed_precision(on_two_ranks):
    plain = mx.optimizer.Signum(learning_rate=1, momentum=0.5, multi_precision=True)
    updater = mx.optimizer.get_updater(hvd.DistributedOptimizer(plain))
    gradient = mx.nd.full(1, hvd.rank() + 1, dtype="float16")
    updater(0, gradient, mx.nd.zeros(1, dtype="float16"))
    master, momentum = updater.states[0]
    assert (gradient.asscalar(), master.dtype, momentum.asscalar()) == (3, np.float32, -0.75)


def test_the_optimizer_forwards_attributes_and_survives_a_pickle(on_two_ranks):
    plain = mx.optimizer.SGD(momentum=0.5)
    optimizer = hvd.DistributedOptimizer(plain)
    optimizer.set_learning_rate(0.25)
    optimizer.set_lr_mult({0: 2})
    optimizer.wd = 0.125
    assert (plain.lr, plain.lr_mult, plain.wd) == (0.25, {0: 2}, 0.125)
    copy = pickle.loads(pickle.dumps(optimizer))
    assert type(copy) is hvd.DistributedOptimizer
    assert (copy.learning_rate, copy.momentum, copy.rescale_grad) == (0.25, 0.5, 0.5)


def test_the_trainer_unwraps_a_distributed_optimizer_with_a_warning(on_two_ranks):
    def make_trainer(params):
        optimizer = hvd.DistributedOptimizer(mx.optimizer.SGD(**OPTIMIZERS["sgd"]))
        with pytest.warns(UserWarning, match="unwrapped"):
            trainer = hvd.DistributedTrainer(params, optimizer)
        assert isinstance(trainer, gluon.Trainer)
        assert type(trainer.optimizer) is mx.optimizer.SGD
        return trainer

    assert_same(train(make_trainer, [hvd.rank()]), train_alone("sgd", [0, 1]))


def test_compressed_gradients_travel_as_float16(on_two_ranks):
    weight = gluon.Parameter("weight", shape=1)
    weight.initialize()
    trainer = hvd.DistributedTrainer([weight], "sgd", compression=hvd.Compression.fp16)
    weight.grad()[:] = 2 * hvd.rank() + 1 + 2**-14
    trainer.allreduce_grads()
    assert (weight.grad().dtype, weight.grad().asscalar()) == (np.float32, 2)
    assert trainer._kvstore is None


def test_trainers_with_prefixes_may_step_in_different_orders(on_two_ranks):
    weights = {name: gluon.Parameter(name, shape=1, init="zeros") for name in "ab"}
    for name in "ab" if hvd.rank() else "ba":
        weights[name].initialize()
        trainer = hvd.DistributedTrainer([weights[name]], "sgd", {"learning_rate": 1}, prefix=name)
        with mx.autograd.record():
            loss = weights[name].data() * (hvd.rank() + {"a": 1, "b": 10}[name])
        loss.backward()
        trainer.step(1)
    assert [weights[name].data().asscalar() for name in "ab"] == [-1.5, -10.5]


def test_a_process_set_trains_apart_from_the_other_ranks(on_three_ranks):
    ends = hvd.add_process_set([0, 2])

    def with_trainer(params):
        return hvd.DistributedTrainer(params, "sgd", OPTIMIZERS["sgd"], process_set=ends)

    def with_optimizer(params):
        optimizer = hvd.DistributedOptimizer(
            mx.optimizer.SGD(**OPTIMIZERS["sgd"]), process_set=ends
        )
        return gluon.Trainer(params, optimizer, kvstore=None)

    expected = train_alone("sgd", [0, 2] if ends.included() else [1])
    assert_same(train(with_trainer, [hvd.rank()]), expected)
    assert_same(train(with_optimizer, [hvd.rank()]), expected)
    hvd.remove_process_set(ends)


def test_a_rank_may_have_several_devices(on_two_ranks):
    devices = [mx.cpu(0), mx.cpu(1)]
    model = make_model(ctx=devices)
    trainer = hvd.DistributedTrainer(model.collect_params(), "sgd", OPTIMIZERS["sgd"])
    for step in range(STEPS):
        parts = (gluon.utils.split_and_load(each, devices) for each in batch(step, [hvd.rank()]))
        for inputs, targets in zip(*parts):
            backward(model, inputs, targets)
        trainer.step(ROWS)
    assert_same(weights_of(model), train_alone("sgd", [0, 1]))


def test_sparse_gradients_are_averaged(on_two_ranks):
    table = gluon.nn.Embedding(3, 1, sparse_grad=True, weight_initializer="zeros")
    table.initialize()
    trainer = hvd.DistributedTrainer(table.collect_params(), "sgd", {"learning_rate": 1})
    with mx.autograd.record():
        loss = table(mx.nd.array([hvd.rank(), 0]))
    loss.backward()
    trainer.step(1)
    assert table.weight.data().asnumpy().tolist() == [[-1.5], [-0.5], [0]]


def test_a_gradient_that_is_stale_on_some_ranks_counts_as_zero_there(on_two_ranks):
    weights = [gluon.Parameter(name, shape=1, init="zeros") for name in "abc"]
    for each in weights:
        each.initialize()
        each.grad()[:] = 100
    trainer = hvd.DistributedTrainer(weights, "sgd", {"learning_rate": 1})
    with mx.autograd.record():
        loss = weights[hvd.rank()].data() * 4
    loss.backward()
    trainer.step(1, ignore_stale_grad=True)
    assert [each.data().asscalar() for each in weights] == [-2, -2, 0]


def test_bad_options_are_refused(on_two_ranks):
    plain = mx.optimizer.SGD()
    for options in ({"num_groups": -1}, {"gradient_predivide_factor": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            hvd.DistributedOptimizer(plain, **options)
        with pytest.raises(ValueError, match=next(iter(options))):
            hvd.DistributedTrainer([], plain, **options)
    assert plain.rescale_grad == 1
    with pytest.raises(ValueError, match="already"):
        hvd.DistributedOptimizer(hvd.DistributedOptimizer(plain))


@pytest.mark.parametrize("has_shapes", [(), (0,), (1,), (0, 1)], ids=str)
def test_parameters_are_broadcast_whenever_they_get_their_values(on_two_ranks, has_shapes):
    inputs, _ = batch(0, [0])
    reference = make_model(seed=1)
    expected = reference(inputs).asnumpy()
    model = make_model(seed=hvd.rank())
    if hvd.rank() in has_shapes:
        model(inputs)
    hvd.broadcast_parameters(model.collect_params(), root_rank=1, prefix="first ")
    assert hvd.broadcast_object(hvd.rank()) == 0  # Nobody waits for a deferred one.
    assert_array_equal(model(inputs).asnumpy(), expected)
    assert_same(weights_of(model), weights_of(reference), tolerance=0)


def test_a_dict_of_arrays_is_broadcast_by_its_keys(on_two_ranks):
    keys = "ab" if hvd.rank() else "ba"
    arrays = {key: mx.nd.full(1, ord(key) + hvd.rank()) for key in keys}
    for bad in ([arrays["a"]], {**arrays, "c": 1}):
        with pytest.raises(ValueError, match="params"):
            hvd.broadcast_parameters(bad)
    hvd.broadcast_parameters(arrays)
    assert [arrays[key].asscalar() for key in "ab"] == [97, 98]
