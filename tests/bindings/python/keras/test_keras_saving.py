"""Saved models, with and without Horovod."""

import zipfile

import pytest
from keras_stack import KERAS_VERSION, hvd, keras
from keras_training import (
    IN_PAIRS,
    MOMENTUM,
    RATE,
    assert_close,
    assert_trained,
    broadcasting,
    descend,
    fit,
    make_model,
    own_path,
    sgd,
    values_of,
)


@pytest.mark.parametrize(("suffix", "passes"), [("keras", 2), ("h5", 1)])
@pytest.mark.usefixtures("on_keras")
def test_training_goes_on_from_a_model_that_one_rank_loads(tmp_path, suffix, passes):
    options, path = {"backward_passes_per_step": passes}, own_path(tmp_path, f"model.{suffix}")
    model = make_model(hvd.DistributedOptimizer(sgd(), **options))
    fit(model, steps=slice(2))
    model.save(path)
    slots = (
        model.optimizer.variables()[-2:] if KERAS_VERSION < (2, 11) else model.optimizer.momentums
    )
    momenta = values_of(slots)

    plain = keras.models.load_model(path).optimizer
    assert not any("horovod" in each.__module__ for each in type(plain).__mro__)
    assert plain.iterations.numpy() == 2
    if suffix == "keras" and KERAS_VERSION >= (2, 13):  # Earlier, that suffix means HDF5 too.
        assert_close(values_of(plain.variables)[-2:], momenta, tolerance=0)
        with zipfile.ZipFile(path) as archive:
            assert b"horovod" not in archive.read("config.json")

    if hvd.rank() == 0:
        model = hvd.load_model(path, **options)
    else:
        model = make_model(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, MOMENTUM), **options))
    fit(model, broadcasting(), steps=slice(2, None))
    assert_trained(model, descend(IN_PAIRS, factor=2) if passes == 2 else descend())


@pytest.mark.parametrize("way", ["custom_optimizers", "custom_objects", "registered"])
@pytest.mark.usefixtures("on_one_keras")
def test_an_optimizer_of_the_user_is_loaded_and_distributed(tmp_path, way):
    class Mine(keras.optimizers.SGD):
        pass

    class Other(keras.optimizers.SGD):
        pass

    if way == "registered":
        keras.utils.register_keras_serializable("tests")(Mine)
    model, path = (
        make_model(hvd.DistributedOptimizer(Mine(RATE, MOMENTUM))),
        own_path(tmp_path, "m.keras"),
    )
    fit(model, steps=slice(2))
    model.save(path)
    if way == "registered":
        assert type(keras.models.load_model(path).optimizer) is Mine
    model = hvd.load_model(
        path,
        custom_optimizers=None if way == "registered" else [Mine],
        custom_objects={"Mine": Other} if way == "custom_objects" else None,
    )
    assert isinstance(model.optimizer, Other if way == "custom_objects" else Mine)
    fit(model, steps=slice(2, None))
    assert_trained(model, descend())


@pytest.mark.skipif(KERAS_VERSION == (2, 11), reason="It cannot save a plain one either")
@pytest.mark.usefixtures("on_one_keras")
def test_a_loss_scale_optimizer_is_loaded_and_distributed(tmp_path):
    scaled = keras.mixed_precision.LossScaleOptimizer(hvd.DistributedOptimizer(sgd()))
    model, path = make_model(scaled), own_path(tmp_path, "model.keras")
    fit(model, steps=slice(2))
    model.save(path)
    model = hvd.load_model(path)
    fit(model, steps=slice(2, None))
    assert_trained(model, descend())


@pytest.mark.usefixtures("on_one_keras")
def test_a_model_that_was_never_compiled_loads(tmp_path):
    path = own_path(tmp_path, "model.keras")
    make_model().save(path)
    assert_trained(hvd.load_model(path), descend([]))
