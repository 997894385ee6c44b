"""Each operation, against NumPy."""

import inspect
import time
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import horovod.mxnet as hvd
from horovod.common import exports

DTYPES = ["uint8", "int8", "int32", "int64", "float16", "float32", "float64"]
SCALES = "prescale_factor=1.0, postscale_factor=1.0"


def values(rank, shape=(4, 3), dtype="float32"):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) % 3 + rank + 1).astype(dtype)


def own(shape=(4, 3), dtype="float32"):
    return mx.nd.array(values(hvd.rank(), shape, dtype), dtype=dtype)


def of_all(*arguments):
    return np.stack([values(rank, *arguments) for rank in range(hvd.size())])


def await_file(path):
    while not Path(path).exists():
        time.sleep(0.01)


def test_the_names_and_signatures_are_horovods():
    reduce = f"average=None, name=None, priority=0, {SCALES}, PS, op=None"
    plain = "name=None, priority=0, PS"
    expected = {
        "allreduce allreduce_": f"tensor, {reduce}",
        "grouped_allreduce grouped_allreduce_": f"tensors, {reduce}",
        "allgather": f"tensor, {plain}",
        "grouped_allgather": f"tensors, {plain}",
        "broadcast broadcast_": f"tensor, root_rank, {plain}",
        "alltoall": f"tensor, splits=None, {plain}",
        "reducescatter": f"tensor, op=0, {plain}, {SCALES}",
        "grouped_reducescatter": f"tensors, op=0, {plain}, {SCALES}",
        "DistributedOptimizer": "optimizer, gradient_predivide_factor=1.0, num_groups=0, PS",
        "DistributedTrainer": f"params, optimizer, optimizer_params=None, "
        f"compression={hvd.Compression.none}, gradient_predivide_factor=1.0, prefix=None, "
        "num_groups=0, PS",
        "broadcast_parameters": "params, root_rank=0, prefix=None",
    }
    for names, signature in expected.items():
        for name in names.split():
            parameters = inspect.signature(getattr(hvd, name)).parameters.values()
            text = ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)
            assert text.replace(f"process_set={hvd.global_process_set}", "PS") == signature
    assert set(exports.__all__) <= set(hvd.__all__) <= set(dir(hvd))
    assert not {"join", "barrier", "synchronize", "elastic"} & set(dir(hvd))


@pytest.mark.parametrize("dtype", DTYPES)
def test_allreduce_combines_in_every_way(on_three_ranks, dtype):
    inputs, tensor = of_all((4, 3), dtype), own(dtype=dtype)
    for op, reference in [
        (hvd.Sum, np.sum),
        (None, np.mean),
        (hvd.Min, np.min),
        (hvd.Max, np.max),
        (hvd.Product, np.prod),
    ]:
        result = hvd.allreduce(tensor, op=op)
        assert result.dtype == tensor.dtype
        assert_allclose(result.asnumpy(), reference(inputs, axis=0), rtol=1e-3)
    assert_array_equal(tensor.asnumpy(), inputs[hvd.rank()])


def test_allreduce_scales_and_takes_the_deprecated_average(on_two_ranks):
    with pytest.warns(DeprecationWarning, match="average"):
        result = hvd.allreduce(own(), False, "scaled", 5, 0.5, 6.0)
    assert_array_equal(result.asnumpy(), 3 * of_all().sum(0))
    with pytest.raises(ValueError, match="op parameter supersedes average"):
        hvd.allreduce(own(), average=True, op=hvd.Sum)


def test_adasum_adds_orthogonal_vectors(on_two_ranks):
    assert_allclose(hvd.allreduce(mx.nd.eye(2)[hvd.rank()], op=hvd.Adasum).asnumpy(), [1, 1])


def test_in_place_forms_write_through_views_and_return_their_tensors(on_three_ranks):
    whole, expected = own(), values(hvd.rank())
    view = whole[1:3]
    assert hvd.allreduce_(view, op=hvd.Sum) is view
    expected[1:3] = of_all().sum(0)[1:3]
    assert_array_equal(whole.asnumpy(), expected)
    assert hvd.broadcast_(whole, 2) is whole
    assert_array_equal(whole.asnumpy()[0], values(2)[0])


def test_a_group_may_mix_shapes_and_types(on_three_ranks):
    kinds = [((4, 3), "float32"), ((5,), "int64"), ((2, 1, 2), "float64")]
    tensors = [own(*kind) for kind in kinds]
    results = hvd.grouped_allreduce(tensors, op=hvd.Sum)
    same = hvd.grouped_allreduce_(tensors, op=hvd.Max)
    assert all(each is tensor for each, tensor in zip(same, tensors))
    for kind, result, tensor in zip(kinds, results, tensors):
        assert_array_equal(result.asnumpy(), of_all(*kind).sum(0))
        assert_array_equal(tensor.asnumpy(), of_all(*kind).max(0))
    assert hvd.grouped_allreduce([]) == hvd.grouped_allgather([]) == []


def test_broadcast_leaves_its_input(on_three_ranks):
    tensor = own(dtype="int32")
    assert_array_equal(hvd.broadcast(tensor, 1).asnumpy(), values(1))
    assert_array_equal(tensor.asnumpy(), values(hvd.rank()))


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float64"])
def test_allgather_joins_uneven_rows(on_three_ranks, dtype):
    expected = np.concatenate([values(rank, (rank + 1, 2), dtype) for rank in range(3)])
    tensor = own((hvd.rank() + 1, 2), dtype)
    first, second = hvd.grouped_allgather([tensor, own((1,), "int32")])
    for result in (first, hvd.allgather(tensor)):
        assert result.dtype == tensor.dtype
        assert_array_equal(result.asnumpy(), expected)
    assert second.asnumpy().tolist() == [1, 2, 3]


@pytest.mark.parametrize("as_array", [False, True])
def test_alltoall_returns_the_received_splits_only_if_it_was_given_some(on_three_ranks, as_array):
    rank = hvd.rank()
    assert_array_equal(hvd.alltoall(own((3, 2))).asnumpy(), of_all((3, 2))[:, rank])
    splits = mx.nd.array([1, 2, 3], dtype="int32") if as_array else [1, 2, 3]
    rows, received = hvd.alltoall(own((6, 2)), splits)
    first = [0, 1, 3][rank]
    assert_array_equal(rows.asnumpy(), of_all((6, 2))[:, first : first + rank + 1].reshape(-1, 2))
    assert (received.dtype, received.asnumpy().tolist()) == (np.int32, [rank + 1] * 3)
    for bad, words in [([1, 2], "Number of entries in splits"), ([1.5, 1, 1], "integers")]:
        with pytest.raises(ValueError, match=words):
            hvd.alltoall(own((6, 2)), bad)


def test_reducescatter_gives_the_first_ranks_the_extra_rows(on_three_ranks):
    def share(array):
        return np.array_split(array, 3)[hvd.rank()]

    assert_allclose(hvd.reducescatter(own()).asnumpy(), share(of_all().mean(0)), rtol=1e-6)
    results = hvd.grouped_reducescatter([own(), own((7,))], hvd.Sum, postscale_factor=2)
    for result, shape in zip(results, [(4, 3), (7,)]):
        assert_array_equal(result.asnumpy(), share(2 * of_all(shape).sum(0)))
    with mx.np_shape(), pytest.raises(ValueError, match="scalar"):
        hvd.reducescatter(mx.np.array(1.0))


def test_arrays_of_mx_np_may_be_scalar_empty_or_boolean(on_three_ranks):
    rank = hvd.rank()
    with mx.np_shape():
        results = [
            hvd.allreduce(mx.np.array(rank + 1.0), op=hvd.Sum),
            hvd.allreduce(mx.np.zeros((0, 2))),
            hvd.allreduce_(mx.np.array([rank == 1, False], dtype=bool), op=hvd.Max),
            hvd.allgather(mx.np.ones((rank, 2))),
            hvd.allgather(mx.np.ones((rank, 0))),
            hvd.reducescatter(mx.np.ones(2), hvd.Sum),
        ]
        assert {type(each) for each in results} == {mx.np.ndarray}
        expected = [6, [], [True, False], [[1, 1]] * 3, [[]] * 3, [3] * (rank < 2)]
        assert [each.asnumpy().tolist() for each in results] == expected


def test_sparse_arrays_and_outputs_of_onednn_are_read_by_their_values(on_two_ranks):
    sparse = (mx.nd.eye(2) * mx.nd.eye(2)[hvd.rank()]).tostype("row_sparse")
    assert hvd.allreduce_(sparse, op=hvd.Sum).stype == "row_sparse"
    assert_array_equal(sparse.asnumpy(), np.eye(2))

    def convolve(rank):
        images = mx.nd.array(values(rank, (2, 16, 5, 5)))
        weight = mx.nd.arange(16 * 16).reshape(16, 16, 1, 1)
        return mx.nd.Convolution(images, weight, kernel=(1, 1), num_filter=16, no_bias=True)

    expected = convolve(0).asnumpy() + convolve(1).asnumpy()
    assert_array_equal(hvd.allreduce(convolve(hvd.rank()), op=hvd.Sum).asnumpy(), expected)
    assert_array_equal(hvd.allreduce_(convolve(hvd.rank()), op=hvd.Sum).asnumpy(), expected)


def test_calls_return_before_the_other_rank_has_made_them(on_two_ranks, tmp_path):
    if hvd.rank() == 1:
        await_file(tmp_path / "returned")
    tensor = own()
    total = hvd.allreduce(tensor, op=hvd.Sum)
    tensor += 100  # The engine orders this after the operation has read it.
    results = [
        hvd.broadcast(total * 2, 0),
        hvd.allreduce_(tensor),
        hvd.reducescatter(total),
    ]
    (tmp_path / "returned").touch()
    expected = of_all().sum(0)
    for result, wanted in zip(
        results, [2 * expected, expected / 2 + 100, np.split(expected, 2)[hvd.rank()]]
    ):
        assert_array_equal(result.asnumpy(), wanted)


def test_operations_match_though_they_become_ready_in_different_orders(on_two_ranks):
    # The first unnamed call waits for "gate" on rank 0, which rank 1 opens only after the second.
    rank = hvd.rank()
    gate = hvd.allreduce(mx.nd.zeros(1), name="gate") if rank == 0 else mx.nd.zeros(1)
    first = hvd.allreduce(gate + 1, op=hvd.Sum)
    second = hvd.allreduce(mx.nd.full(1, 10), op=hvd.Sum)
    assert second.asscalar() == 20
    if rank == 1:
        hvd.allreduce(mx.nd.zeros(1), name="gate")
    assert first.asscalar() == 2


def test_a_name_can_be_used_again_at_once(on_two_ranks):
    results = [hvd.allreduce(own((1,)) * step, name="again", op=hvd.Sum) for step in range(200)]
    assert [each.asscalar() for each in results] == [3 * step for step in range(200)]


def test_a_failure_surfaces_where_the_result_is_read_and_the_job_goes_on(on_two_ranks):
    computed = hvd.allreduce(own((hvd.rank() + 1,)), name="uneven") + 1
    with pytest.raises(mx.MXNetError, match=r"Mismatched.*uneven"):
        computed.asnumpy()
    tensor = hvd.broadcast_(own(), root_rank=7)
    with pytest.raises(mx.MXNetError, match="7"):
        tensor.wait_to_read()
    with pytest.raises(mx.MXNetError, match="Mismatched"):
        hvd.allgather(own((1, hvd.rank() + 1)))
    assert hvd.allreduce(own((1,)), name="uneven", op=hvd.Sum).asscalar() == 3


def test_an_input_that_holds_an_error_passes_it_on_and_frees_the_name(on_two_ranks):
    poisoned = hvd.allreduce(mx.nd.random.normal(0, -1, (2,)), name="poisoned")
    with pytest.raises(mx.MXNetError, match="scale"):
        poisoned.asnumpy()
    assert hvd.allreduce(own((1,)), name="poisoned", op=hvd.Sum).asscalar() == 3


def test_what_is_no_array_is_refused_at_the_call(on_two_ranks):
    for call in (hvd.allreduce, hvd.allgather, hvd.alltoall):
        with pytest.raises(TypeError, match="NDArray"):
            call(np.ones(2))
    with pytest.raises(TypeError, match="list of tensors"):
        hvd.grouped_allreduce(own())
    with pytest.raises(ValueError, match="name"):
        hvd.allreduce(own(), name=3)


def test_autograd_does_not_see_operations(on_two_ranks):
    tensor = own()
    tensor.attach_grad()
    with mx.autograd.record():
        result = (tensor * hvd.allreduce(tensor, op=hvd.Sum)).sum()
        assert mx.autograd.is_recording()
    result.backward()
    assert_array_equal(tensor.grad.asnumpy(), of_all().sum(0))


def test_a_process_set_counts_its_own_calls_and_is_removed_after_them(on_three_ranks):
    ends = hvd.add_process_set([0, 2])
    if ends.included():
        assert hvd.allgather(own((1,)), process_set=ends).asnumpy().tolist() == [1, 3]
        results = [
            hvd.allreduce(own((1,)), process_set=ends),
            hvd.broadcast(own((1,)), 2, process_set=ends),
            hvd.reducescatter(own((2,)), hvd.Sum, process_set=ends),
        ]
    else:
        with pytest.raises(mx.MXNetError, match="process set"):
            hvd.allreduce(own(), process_set=ends).asnumpy()
    assert hvd.remove_process_set(ends)
    if hvd.rank() != 1:
        assert [each.asscalar() for each in results] == [2, 3, 4 + hvd.rank()]
    assert hvd.allreduce(own((1,)), op=hvd.Sum).asscalar() == 6


def test_objects_travel(on_two_ranks):
    assert hvd.broadcast_object({"epoch": hvd.rank()}, 1, "state") == {"epoch": 1}
    assert [each.asscalar() for each in hvd.allgather_object(own((1,)))] == [1, 2]
