"""The collectives on values."""

import numpy as np
import pytest
from keras_stack import hvd, keras


@pytest.mark.usefixtures("on_keras")
def test_allreduce_takes_any_value_and_averages_by_default():
    own = hvd.rank() + 1.0
    assert float(hvd.allreduce(own)) == 1.5
    assert np.asarray(hvd.allreduce([hvd.rank(), 4], op=hvd.Sum)).tolist() == [1, 8]
    assert np.asarray(hvd.allreduce(np.full((2, 3), own).T, "named")).tolist() == [[1.5] * 2] * 3
    assert float(hvd.allreduce(own, prescale_factor=2.0, postscale_factor=3.0)) == 9
    assert float(hvd.allreduce(1 + 2**-12, compression=hvd.Compression.fp16)) == 1
    with pytest.warns(DeprecationWarning, match="average="):
        assert float(hvd.allreduce(own, average=False)) == 3
    with pytest.raises(ValueError, match="supersedes average"):
        hvd.allreduce(own, average=True, op=hvd.Sum)


@pytest.mark.usefixtures("on_keras")
def test_allgather_broadcast_and_reducescatter_return_tensors_of_the_backend():
    rank = hvd.rank()
    results = [
        hvd.allgather([[rank + 0.5] * 2] * (rank + 1)),
        hvd.broadcast([rank, 7], 1),
        hvd.reducescatter(np.arange(3, dtype="float32") * (rank + 1)),
    ]
    assert [np.asarray(each).tolist() for each in results] == [
        [[0.5, 0.5], [1.5, 1.5], [1.5, 1.5]],
        [1, 7],
        [[0, 1.5], [3]][rank],
    ]
    package = {"jax": "jaxlib"}.get(keras.backend.backend(), keras.backend.backend())
    assert {type(each).__module__.partition(".")[0] for each in results} == {package}


@pytest.mark.usefixtures("on_keras")
def test_values_of_64_bits_keep_them():
    rank, large, fine = hvd.rank(), 2**60 + 1, 1 + 2**-40
    results = [
        hvd.allreduce(np.int64(large + rank), op=hvd.Sum),
        hvd.allreduce(np.float64(fine)),
        hvd.allreduce(np.float64(1.5), compression=hvd.Compression.fp16),
        hvd.allgather([np.float64(fine + rank)]),
        hvd.broadcast(np.array([large * rank]), 1),
        hvd.broadcast(hvd.reducescatter(np.full(2, fine)), 0),
    ]
    expected = [2 * large + 1, fine, 1.5, [fine, fine + 1], [large], [fine]]
    assert [np.asarray(each).tolist() for each in results] == expected
    assert {np.asarray(each).itemsize for each in results} == {8}


@pytest.mark.usefixtures("on_keras")
def test_objects_barrier_and_join():
    rank = hvd.rank()
    assert hvd.broadcast_object({"rank": rank}, 1) == {"rank": 1}
    assert hvd.allgather_object([rank] * rank) == [[], [1]]
    hvd.barrier()
    if rank == 1:
        assert float(hvd.allreduce(3.0, "alone")) == 1.5
    assert hvd.join() == 1


@pytest.mark.usefixtures("on_keras")
def test_global_variables_exist_only_in_graph_mode():
    with pytest.raises(RuntimeError, match="does not support eager execution"):
        hvd.broadcast_global_variables(0)
