"""The values of every op, against NumPy."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from tf_modes import adasum, evaluate, registered, sample, samples

import horovod.tensorflow as hvd

NUMBERS = [
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "complex128",
]
REFERENCES = {
    hvd.Average: np.mean,
    hvd.Sum: np.sum,
    hvd.Min: np.min,
    hvd.Max: np.max,
    hvd.Product: np.prod,
}


def typed(values, dtype):
    return tf.constant(np.asarray(values).astype(tf.as_dtype(dtype).as_numpy_dtype))


def test_allreduce_combines_by_each_op_and_scales(on_three_ranks, mode):
    def build():
        own = tf.constant(sample(hvd.rank()))
        scales = {"prescale_factor": 0.5, "postscale_factor": 4}
        return {op: hvd.allreduce(own, op=op, **scales) for op in REFERENCES}, own

    results, own = evaluate(mode, build)
    for op, reference in REFERENCES.items():
        assert_allclose(results[op], 4 * reference(0.5 * samples(), axis=0))
    assert_array_equal(own, sample(hvd.rank()))


def test_adasum_combines_two_ranks(on_two_ranks, mode):
    result = evaluate(mode, lambda: hvd.allreduce(tf.constant(sample(hvd.rank())), op=hvd.Adasum))
    assert_allclose(result, adasum(*samples()))


def test_every_type_goes_through_every_op(on_two_ranks, mode):
    rank = hvd.rank()

    def build():
        owns = {dtype: typed([rank + 1, 4 * rank], dtype) for dtype in NUMBERS}
        return {
            dtype: (
                hvd.allreduce(own, op=hvd.Sum),
                hvd.allgather(own),
                hvd.broadcast(own, 1),
                hvd.alltoall(own),
                hvd.reducescatter(own, op=hvd.Sum),
            )
            for dtype, own in owns.items()
        }

    expected = [3, 4], [1, 0, 2, 4], [2, 4], [[1, 2], [0, 4]][rank], [[3], [4]][rank]
    for dtype, results in evaluate(mode, build).items():
        assert [each.dtype.name for each in results] == [dtype] * 5
        assert tuple(each.tolist() for each in results) == expected


def test_booleans_are_moved_and_an_integer_average_truncates(on_two_ranks):
    flag = tf.constant([hvd.rank() == 1])
    assert hvd.allgather(flag).numpy().tolist() == [False, True]
    assert hvd.broadcast(flag, 1).numpy().tolist() == [True]
    assert int(hvd.allreduce(tf.constant(-3 * hvd.rank()))) == -1


def test_strings_are_moved_byte_for_byte(on_two_ranks, mode):
    rows = [[[b"", b"a\0b"], [b"\xff\xfe", b"x"]], [["größe".encode(), b""], [b"long" * 9, b"y"]]]
    rank = hvd.rank()

    def build():
        own = tf.constant(rows[rank])
        uneven, received = hvd.alltoall(own, [[0, 1], [2, 0]][rank])
        return {
            "gathered": hvd.allgather(own[rank:]),
            "grouped": hvd.grouped_allgather([own, tf.constant([rank])])[0],
            "broadcast": hvd.broadcast(own, 1),
            "scalar": tf.reshape(hvd.broadcast(own[1, 0], 0), [1]),
            "even": hvd.alltoall(own),
            "uneven": uneven,
            "received": received,
        }

    assert {key: each.tolist() for key, each in evaluate(mode, build).items()} == {
        "gathered": rows[0] + rows[1][1:],
        "grouped": rows[0] + rows[1],
        "broadcast": rows[1],
        "scalar": [b"\xff\xfe"],
        "even": [rows[0][rank], rows[1][rank]],
        "uneven": [rows[1], rows[0][:1]][rank],
        "received": [[0, 2], [1, 0]][rank],
    }


def test_allgather_joins_different_numbers_of_rows_even_none(on_three_ranks, mode):
    def build():
        own = tf.constant(sample(hvd.rank(), (hvd.rank(), 2)))
        gathered = hvd.allgather(own)
        assert mode == "eager" or gathered.shape.as_list() == [None, 2]
        return gathered, hvd.allgather(own[:0]), hvd.grouped_allgather([own, [hvd.rank()], -own])

    gathered, nothing, group = evaluate(mode, build)
    expected = np.concatenate([sample(rank, (rank, 2)) for rank in range(3)])
    assert nothing.shape == (0, 2)
    assert group[1].tolist() == [0, 1, 2]
    for result in gathered, group[0], -group[2]:
        assert_array_equal(result, expected)


def test_alltoall_follows_the_splits_and_leaves_the_last_rows_unsent(on_three_ranks, mode):
    rank = hvd.rank()
    output, received = evaluate(mode, lambda: hvd.alltoall(tf.range(5) + 10 * rank, [0, 1, 2]))
    assert received.dtype == np.int32
    assert received.tolist() == [rank] * 3
    assert output.tolist() == [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]][rank]


def test_reducescatter_gives_the_first_ranks_the_rows_left_over(on_three_ranks, mode):
    rank = hvd.rank()

    def build():
        four, two = (tf.constant(sample(rank, (rows, 2))) for rows in (4, 2))
        group = hvd.grouped_reducescatter([four, two], op=hvd.Sum, postscale_factor=2)
        return [hvd.reducescatter(four, prescale_factor=0.5), *group]

    expected = samples((4, 2)).mean(0) / 2, 2 * samples((4, 2)).sum(0), 2 * samples((2, 2)).sum(0)
    for result, whole in zip(evaluate(mode, build), expected):
        assert_allclose(result, np.array_split(whole, 3)[rank])


def test_a_group_keeps_its_order_across_types_and_slices(on_two_ranks, mode):
    rank = hvd.rank()

    def build():
        def slices(rows):
            return tf.IndexedSlices(tf.ones((1, 2)), tf.constant([rank]), tf.constant([rows, 2]))

        members = [tf.constant(rank + 1.0), slices(3), tf.constant([2 * rank]), slices(4), [4.0]]
        return list(map(tf.convert_to_tensor, hvd.grouped_allreduce(members)))

    halves = [[0.5, 0.5], [0.5, 0.5], [0, 0], [0, 0]]
    assert [each.tolist() for each in evaluate(mode, build)] == [1.5, halves[:3], [1], halves, [4]]
    assert hvd.grouped_allreduce([]) == hvd.grouped_allgather([]) == []
    assert hvd.grouped_reducescatter([]) == []


def test_the_average_of_integer_slices_is_a_true_division(on_two_ranks, mode):
    def build():
        own = tf.IndexedSlices(tf.constant([2 * hvd.rank() + 1]), tf.constant([0]))
        return hvd.allreduce(own).values

    values = evaluate(mode, build)
    assert (values.tolist(), values.dtype) == ([0.5, 1.5], "float64")


def test_slices_are_gathered_with_their_duplicates(on_two_ranks, mode):
    def build():
        rows = [[1], [1, 2]][hvd.rank()]
        own = tf.IndexedSlices(tf.fill([len(rows), 1], 6.0), tf.constant(rows), tf.constant([5, 1]))
        results = (
            hvd.allreduce(own, compression=hvd.Compression.fp16),
            hvd.allreduce(own, op=hvd.Sum),
        )
        return [(each.values, each.indices, each.dense_shape) for each in results]

    average, total = evaluate(mode, build)
    assert [each.tolist() for each in average] == [[[3], [3], [3]], [1, 1, 2], [5, 1]]
    assert total[0].tolist() == [[6], [6], [6]]


@pytest.mark.parametrize(("compression", "sent"), [("fp16", 1 + 2**-10), ("bf16", 1.0)])
def test_compression_rounds_only_floats_and_restores_the_type(on_two_ranks, compression, sent):
    options = {"compression": getattr(hvd.Compression, compression), "op": hvd.Sum}
    value = tf.constant([1.001, 1.001], tf.float64)
    real, whole = hvd.grouped_allreduce([value, tf.constant(100_001)], **options)
    assert (real.dtype, real[0], whole) == (tf.float64, 2 * sent, 200_002)
    assert hvd.allreduce(tf.Variable(value), **options)[0] == 2 * sent
    assert hvd.reducescatter(value, **options) == 2 * sent


def test_average_is_a_deprecated_way_to_choose_the_op(on_two_ranks):
    with pytest.warns(DeprecationWarning, match="average="):
        assert hvd.allreduce(tf.constant(2), average=False) == 4
    with pytest.raises(ValueError, match="op parameter supersedes average"):
        hvd.allreduce(tf.constant(2), average=True, op=hvd.Sum)


def test_ops_go_to_the_device_that_is_asked_for(on_two_ranks):
    with tf.Graph().as_default():
        dense = tf.ones((1, 1))
        members = [dense, tf.IndexedSlices(dense, tf.constant([0]))]
        results = hvd.grouped_allreduce(members, device_dense="/CPU:1", device_sparse="/CPU:2")
        assert [results[0].device, results[1].indices.device] == ["/device:CPU:1", "/device:CPU:2"]


def test_only_members_take_part_in_a_process_set(on_three_ranks, mode):
    rank = hvd.rank()
    with registered([0, 2]) as ends:
        identifier = ends.process_set_id
        assert hvd.mpi_ops._basics._get_process_set_ids_and_ranks()[identifier] == [0, 2]
        place = evaluate(
            mode, lambda: [hvd.size_op(identifier), hvd.process_set_included_op(identifier)]
        )
        assert place == [2, rank != 1]

        def build():
            own = tf.constant([rank, 10.0 + rank])
            return [
                hvd.allreduce(own, process_set=ends),
                hvd.allgather(own, process_set=ends),
                hvd.broadcast(own, 2, process_set=ends),
                hvd.alltoall(own, process_set=ends),
                hvd.reducescatter(own, process_set=ends),
            ]

        if rank == 1:
            with pytest.raises(tf.errors.InvalidArgumentError, match="not a member"):
                evaluate(mode, build)
        else:
            own_parts = ([0, 2], [1]) if rank == 0 else ([10, 12], [11])
            results = [each.tolist() for each in evaluate(mode, build)]
            assert results == [[1, 11], [0, 10, 2, 12], [2, 12], *own_parts]
            assert hvd.allgather_object(rank, process_set=ends) == [0, 2]


def test_queries_give_the_layout_as_int32_scalars(on_three_ranks, mode):
    queries = hvd.size_op, hvd.rank_op, hvd.local_size_op, hvd.local_rank_op
    results = evaluate(mode, lambda: [query(name="asked") for query in queries])
    assert results == [3, hvd.rank(), 3, hvd.rank()]
    assert {(each.dtype.name, each.shape) for each in results} == {("int32", ())}
    assert evaluate(mode, lambda: hvd.process_set_included_op(99)) < 0


def test_joined_ranks_add_nothing_and_all_learn_who_was_last(on_three_ranks, mode):
    for step in range(hvd.rank()):
        average = evaluate(mode, lambda: hvd.allreduce(tf.constant(6.0)))
        assert average == [4, 2][step]
    assert evaluate(mode, hvd.join) == 2


def test_objects_travel_in_any_mode_and_add_no_nodes(on_two_ranks):
    own = {"rank": hvd.rank()} if hvd.rank() else None
    assert hvd.broadcast_object(own, 1) == {"rank": 1}
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        graph.finalize()
        assert hvd.broadcast_object(own, 1, session=session, name="settings") == {"rank": 1}
        assert hvd.broadcast_object_fn(1, session)(own) == {"rank": 1}
        assert hvd.allgather_object(own) == [None, {"rank": 1}]


def test_keras_synchronizes_batch_normalization_without_horovod_keras(on_two_ranks):
    layers = tf.keras.layers
    if hasattr(layers, "experimental") and hasattr(layers.experimental, "SyncBatchNormalization"):
        layer = layers.experimental.SyncBatchNormalization(epsilon=1e-9)
    else:
        layer = layers.BatchNormalization(epsilon=1e-9, synchronized=True)
    normalized = layer(tf.constant([[5.0 * hvd.rank()]]), training=True)
    np.testing.assert_allclose(normalized, [[2 * hvd.rank() - 1]], rtol=1e-5)
