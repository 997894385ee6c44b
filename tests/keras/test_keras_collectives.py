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
        hvd.reducescatter(np.arange(3.0) * (rank + 1)),
    ]
    assert [np.asarray(each).tolist() for each in results] == [
        [[0.5, 0.5], [1.5, 1.5], [1.5, 1.5]],
        [1, 7],
        [[0, 1.5], [3]][rank],
    ]
    package = {"jax": "jaxlib"}.get(keras.backend.backend(), keras.backend.backend())
    assert {type(each).__module__.partition(".")[0] for each in results} == {package}


@pytest.mark.usefixtures("on_keras")
def test_global_variables_exist_only_in_graph_mode():
    with pytest.raises(RuntimeError, match="does not support eager execution"):
        hvd.broadcast_global_variables(0)
