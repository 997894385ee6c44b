"""What the Keras modules export, and what kind of object a distributed optimizer is."""

import inspect
import sys

import numpy as np
import pytest
from keras_stack import KERAS_VERSION, hvd, hvd_tf, hvd_tf_keras, keras
from keras_training import (
    MOMENTUM,
    RATE,
    X,
    Y,
    assert_trained,
    descend,
    fit,
    fit_alone,
    make_model,
    rows,
    sgd,
)


@pytest.mark.usefixtures("on_tf_keras")
def test_the_modules_export_the_names_of_horovod():
    common = """init shutdown is_initialized rank size local_rank local_size cross_rank cross_size
        start_timeline stop_timeline mpi_built gloo_built nccl_built ddl_built ccl_built cuda_built
        rocm_built mpi_enabled gloo_enabled mpi_threads_supported Average Sum Adasum Compression
        global_process_set ProcessSet add_process_set remove_process_set callbacks elastic
        DistributedOptimizer PartialDistributedOptimizer allreduce allgather broadcast reducescatter
        broadcast_global_variables load_model"""
    for module in (hvd, hvd_tf_keras):
        assert [name for name in common.split() if not hasattr(module, name)] == []
        assert module.Compression is hvd_tf.Compression
        for name in ("KerasState", "run", "CommitStateCallback", "UpdateBatchStateCallback"):
            assert getattr(module.elastic, name) is getattr(hvd.elastic, name)


@pytest.mark.usefixtures("on_tf_keras")
def test_positional_arguments_have_the_order_of_each_module():
    def after(function, name):
        names = list(inspect.signature(function).parameters)
        return names[names.index(name) + 1]

    assert after(hvd.DistributedOptimizer, "op") == "num_groups"
    assert after(hvd_tf_keras.DistributedOptimizer, "op") == "backward_passes_per_step"
    assert after(hvd.PartialDistributedOptimizer, "op") == "groups"
    assert after(hvd.callbacks.BestModelCheckpoint, "verbose") == "mode"
    assert after(hvd_tf_keras.callbacks.BestModelCheckpoint, "verbose") == "save_weights_only"


@pytest.mark.usefixtures("on_keras")
def test_only_the_backend_in_use_is_imported():
    modules = {"horovod.tensorflow", "horovod.torch"}
    assert modules & set(sys.modules) == modules & {f"horovod.{keras.backend.backend()}"}


@pytest.mark.usefixtures("on_keras")
def test_the_result_is_a_new_instance_of_a_subclass_with_the_same_name():
    plain = keras.optimizers.Adam(0.25, beta_1=0.5)
    plain.iterations.assign(7)
    optimizer = hvd.DistributedOptimizer(plain)
    assert optimizer is not plain
    assert isinstance(optimizer, type(plain))
    assert type(optimizer).__name__ == "Adam"
    assert optimizer.get_config() == plain.get_config()
    assert optimizer.iterations.numpy() == 7
    assert list(map(id, optimizer.variables())) == list(map(id, optimizer.variables))


@pytest.mark.usefixtures("on_quickest_keras")
def test_the_wrapper_has_the_slots_the_arguments_and_the_rate_of_the_original():
    class Own(type(sgd())):
        def __init__(self, *arguments, note=None, **options):  # `get_config` omits the note.
            super().__init__(*arguments, **options)
            self.note = note

    plain = Own(RATE, MOMENTUM, note="kept")
    model = make_model(plain)
    model.train_on_batch(rows(X[0]), rows(Y[0]))
    model.compile(hvd.DistributedOptimizer(plain), "mse")
    plain.learning_rate = RATE / 2
    fit(model, steps=slice(1, 3))
    assert_trained(model, descend(range(3), rates=[RATE, RATE / 2, RATE / 2]))
    assert (model.optimizer.note, plain.iterations.numpy()) == ("kept", 3)
    # The original still steps alone.
    model.compile(plain, "mse")
    fit(model, steps=slice(hvd.rank() + 1))
    assert plain.iterations.numpy() == 4 + hvd.rank()


@pytest.mark.skipif(KERAS_VERSION < (2, 11), reason="its optimizers have no weight decay")
@pytest.mark.usefixtures("on_quickest_keras")
def test_a_schedule_without_a_config_and_exclusions_from_weight_decay_are_kept():
    class Constant(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return RATE

    def decaying(rate):
        optimizer = keras.optimizers.SGD(rate, weight_decay=0.5)
        optimizer.exclude_from_weight_decay(var_names=["bias"])
        return optimizer

    model = make_model(hvd.DistributedOptimizer(decaying(Constant())))
    fit(model)
    assert_trained(model, fit_alone(make_model(decaying(RATE))))


@pytest.mark.usefixtures("on_one_keras")
def test_wrapping_twice_and_copying_by_config_still_reduce_once():
    twice = hvd.DistributedOptimizer(hvd.DistributedOptimizer(sgd(), op=hvd.Sum), op=hvd.Sum)
    for optimizer in (twice, type(twice).from_config(twice.get_config())):
        model = make_model(optimizer)
        fit(model)
        assert_trained(model, descend(factor=2))


@pytest.mark.usefixtures("on_one_keras")
def test_bad_arguments_are_refused():
    for options, complaint in [
        ({"op": hvd.Adasum}, "must be hvd.Average or hvd.Sum"),
        ({"op": hvd.Sum, "gradient_predivide_factor": 2.0}, "only with op=hvd.Average"),
        ({"backward_passes_per_step": 0}, "at least 1"),
        ({"groups": -1}, "groups must be"),
        ({"groups": [[np.zeros(1)]]}, "groups must hold"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            hvd.DistributedOptimizer(sgd(), **options)
    with pytest.raises(ValueError, match="Expected a Keras optimizer, not str"):
        hvd.DistributedOptimizer("adam")
    with pytest.raises(ValueError, match="local_layers must be a Keras layer"):
        hvd.PartialDistributedOptimizer(sgd(), local_layers=make_model().weights)
    with pytest.raises(ValueError, match="has no weights yet"):
        hvd.PartialDistributedOptimizer(sgd(), local_layers=[keras.layers.Dense(1)])
    with pytest.warns(DeprecationWarning, match="num_groups"):
        hvd.DistributedOptimizer(sgd(), num_groups=2)
