"""Each collective of horovod.numpy, against NumPy on the arrays of all ranks."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import horovod.numpy as hvd

pytestmark = pytest.mark.usefixtures("on_numpy")


def of_all(*shape):
    return np.random.default_rng(1).uniform(1, 2, (hvd.size(), *shape))


def test_each_reduction_with_scale_factors():
    everybody = of_all(5, 2)
    own = everybody[hvd.rank()]
    references = {
        None: np.mean,
        hvd.Sum: np.sum,
        hvd.Min: np.min,
        hvd.Max: np.max,
        hvd.Product: np.prod,
    }
    for op, reference in references.items():
        expected = 3 * reference(2 * everybody, axis=0)
        options = {"op": op, "prescale_factor": 2, "postscale_factor": 3}
        assert_allclose(hvd.allreduce(own, **options), expected)
        assert_allclose(hvd.synchronize(hvd.allreduce_async(own, **options)), expected)
        assert_allclose(hvd.allreduce_(own.copy(), **options), expected)
        assert_allclose(hvd.synchronize(hvd.allreduce_async_(own.copy(), **options)), expected)
    assert_array_equal(own, of_all(5, 2)[hvd.rank()])


def test_adasum_adds_orthogonal_arrays_or_names_its_condition():
    own = np.eye(hvd.size())[hvd.rank()]
    if hvd.size() == 2:
        assert_allclose(hvd.allreduce(own, op=hvd.Adasum), [1, 1])
    else:
        with pytest.raises(NotImplementedError, match="power of 2"):
            hvd.allreduce(own, op=hvd.Adasum)


def test_groups_of_mixed_types():
    rank, size, everybody = hvd.rank(), hvd.size(), of_all(4)

    def group():
        return [everybody[rank].copy(), np.full((size, 2), rank, np.int16)]

    sums = [everybody.sum(0), np.full((size, 2), sum(range(size)))]
    gathered = [everybody.ravel(), np.repeat(range(size), 2 * size).reshape(-1, 2)]
    shares = [np.array_split(each, size)[rank] for each in sums]
    for results, expected in [
        (hvd.grouped_allreduce(group(), op=hvd.Sum), sums),
        (hvd.grouped_allreduce_(group(), op=hvd.Sum), sums),
        (hvd.synchronize(hvd.grouped_allreduce_async(group(), op=hvd.Sum)), sums),
        (hvd.synchronize(hvd.grouped_allreduce_async_(group(), op=hvd.Sum)), sums),
        (hvd.grouped_allgather(group()), gathered),
        (hvd.synchronize(hvd.grouped_allgather_async(group())), gathered),
        (hvd.grouped_reducescatter(group(), op=hvd.Sum), shares),
        (hvd.synchronize(hvd.grouped_reducescatter_async(group(), op=hvd.Sum)), shares),
    ]:
        assert [each.dtype for each in results] == [np.float64, np.int16]
        for result, reference in zip(results, expected):
            assert_allclose(result, reference)
    assert hvd.grouped_allreduce([]) == hvd.grouped_allgather([]) == []


def test_reducescatter_gives_the_first_ranks_the_extra_rows():
    everybody = of_all(7, 2)
    own, expected = everybody[hvd.rank()], np.array_split(everybody.mean(0), hvd.size())[hvd.rank()]
    assert_allclose(hvd.reducescatter(own, prescale_factor=2, postscale_factor=3), 6 * expected)
    assert_allclose(hvd.synchronize(hvd.reducescatter_async(own)), expected)


def test_alltoall_with_uneven_splits():
    rank, size = hvd.rank(), hvd.size()
    splits = np.arange(size) + rank
    own = np.repeat(10 * rank + np.arange(size), splits)
    expected = np.repeat(10 * np.arange(size) + rank, splits)
    for rows, counts in hvd.alltoall(own, splits), hvd.synchronize(hvd.alltoall_async(own, splits)):
        assert_array_equal(rows, expected)
        assert_array_equal(counts, splits)


def test_named_calls_match_in_any_order():
    rank, size = hvd.rank(), hvd.size()
    target = np.full(2, rank)
    starts = {
        "gather": lambda: hvd.allgather_async([rank], "gather"),
        "copy": lambda: hvd.broadcast_async([rank], 1, "copy"),
        "overwrite": lambda: hvd.broadcast_async_(target, 1, "overwrite"),
        "in": lambda: hvd.recv_async(np.array([-1]), (rank - 1) % size, "ring"),
        "out": lambda: hvd.send_async([rank], (rank + 1) % size, "ring"),
    }
    handles = {key: starts[key]() for key in sorted(starts, reverse=rank == 1)}
    results = {key: hvd.synchronize(handle) for key, handle in handles.items()}
    assert results.pop("out") is None
    assert results["overwrite"] is target
    assert {key: each.tolist() for key, each in results.items()} == {
        "gather": list(range(size)),
        "copy": [1],
        "overwrite": [1, 1],
        "in": [(rank - 1) % size],
    }


def test_compression_rounds_floats_only():
    group = [np.float64([1 + 2**-9, 1 + 2**-12]), np.int64(4097)]
    for compression, first in (hvd.Compression.fp16, 1 + 2**-9), (hvd.Compression.bf16, 1):
        floats, integer = hvd.grouped_allreduce(group, compression=compression, op=hvd.Max)
        assert (floats.dtype, floats.tolist(), integer) == (np.float64, [first, 1], 4097)


def test_a_process_set_leaves_out_the_other_ranks():
    last = hvd.size() - 1
    members = list(range(1, last + 1))
    some = hvd.add_process_set(members)
    own = np.full(len(members), hvd.rank())
    if some.included():
        assert hvd.allreduce(own, op=hvd.Sum, process_set=some)[0] == sum(members)
        assert hvd.reducescatter(own, op=hvd.Sum, process_set=some).tolist() == [sum(members)]
        assert hvd.allgather(own[:1], process_set=some).tolist() == members
        assert hvd.alltoall(own, process_set=some).tolist() == members
        assert hvd.broadcast(own, last, process_set=some)[0] == last
        hvd.barrier(some)
    else:
        with pytest.raises(ValueError, match="member"):
            hvd.allreduce(own, process_set=some)
    assert hvd.remove_process_set(some)


def test_objects_and_join():
    assert hvd.broadcast_object({"rank": hvd.rank()}, 1) == {"rank": 1}
    assert hvd.allgather_object(hvd.rank()) == list(range(hvd.size()))
    if hvd.rank() == 1:
        assert hvd.allreduce(6.0) == 6 / hvd.size()
    assert hvd.join() == 1


def test_wrong_arguments_start_nothing():
    array, read_only = np.zeros(4), np.broadcast_to(0.0, 4)
    for error, message, call in [
        (ValueError, "read-only", lambda: hvd.allreduce_(read_only)),
        (ValueError, "read-only", lambda: hvd.recv(read_only, 0)),
        (TypeError, "needs an array, not a list", lambda: hvd.broadcast_([1], 0)),
        (TypeError, "not one array", lambda: hvd.grouped_allreduce(array)),
        (ValueError, "overlap", lambda: hvd.grouped_allreduce_([array, array[1:]])),
        (ValueError, "a scalar has none", lambda: hvd.allgather(1)),
        (ValueError, "a scalar has none", lambda: hvd.alltoall("text")),
        (ValueError, "only hvd.Average and hvd.Sum", lambda: hvd.reducescatter(array, op=hvd.Max)),
        (ValueError, "entries in splits", lambda: hvd.alltoall(array, [4])),
        (ValueError, "list of integers", lambda: hvd.alltoall(array, [0.5] * hvd.size())),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()


def test_no_framework_is_imported():
    assert not {"jax", "keras", "tensorflow", "torch"} & sys.modules.keys()
