"""Pytrees and their types, and the errors for ranks that disagree."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import horovod.jax as hvd

pytestmark = pytest.mark.usefixtures("on_jax")


def as_lists(tree):
    return jax.tree.map(lambda leaf: (leaf.dtype.name, leaf.tolist()), tree)


def finish(function, argument):
    """Raises the function's error, even if the function fails only after it has returned."""
    function(argument)
    hvd.barrier()


def test_each_collective_keeps_the_structure_and_the_types():
    rank = hvd.rank()
    types = ["bool", "uint8", "int32", "bfloat16", "float16", "float8_e4m3fn", "complex64"]

    def tree(*values):
        leaves = [np.array(values).astype(jnp.dtype(each)) for each in types]
        return {"leaves": leaves, "nothing": None, "empty": (np.zeros((0, 2), "float32"),)}

    def everything(own):
        hvd.send(own, (rank + 1) % 3)
        return [
            hvd.grouped_allreduce(own, op=hvd.Sum),
            hvd.grouped_reducescatter(own, op=hvd.Sum),
            hvd.grouped_allgather(own),
            hvd.broadcast(own, 2),
            hvd.alltoall(own),
            hvd.recv(own, (rank - 1) % 3),
        ]

    expected = [
        tree(3, 6, 0),
        tree([3, 6, 0][rank]),
        tree(0, 2, 0, 1, 2, 0, 2, 2, 0),
        tree(2, 2, 0),
        [tree(0, 1, 2), tree(2, 2, 2), tree(0, 0, 0)][rank],
        tree((rank - 1) % 3, 2, 0),
    ]
    for function in everything, jax.jit(everything):
        results = function(tree(rank, 2, 0))
        assert as_lists(results) == as_lists(expected)
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(results))
        assert function({}) == [{}] * 6


def test_rows_may_be_uneven_outside_transformations():
    rank = hvd.rank()
    assert hvd.allgather([jnp.full(rank, rank)])[0].tolist() == [1, 2, 2]
    tree = {"id": np.full(3, rank, "int32"), "x": np.ones((3, 2), "float32")}
    received, splits = hvd.alltoall(tree, [2, 0, 1])
    assert received["id"].tolist() == [[0, 0, 1, 1, 2, 2], [], [0, 1, 2]][rank]
    assert (received["x"].shape, splits.tolist()) == (([6, 0, 3][rank], 2), [[2, 0, 1][rank]] * 3)


def test_64_bits_are_never_lost_in_silence():
    large, fine = np.int64(2**60 + 1), np.float64(1 + 2**-40)
    assert as_lists(hvd.allreduce([large, fine], op=hvd.Max)) == as_lists([large, fine])
    assert hvd.allreduce(fine, compression=hvd.Compression.bf16).dtype == np.float64
    assert hvd.allgather(np.array([str(hvd.rank())])).tolist() == ["0", "1", "2"]
    with pytest.raises(OverflowError, match="does not fit into int32"):
        jax.jit(lambda: hvd.allreduce(large))()
    jax.config.update("jax_enable_x64", True)
    try:
        results = jax.jit(lambda tree: hvd.allreduce(tree, op=hvd.Max))([large, fine])
        assert as_lists(results) == as_lists([large, fine])
    finally:
        jax.config.update("jax_enable_x64", False)


def test_random_keys_are_moved_but_not_reduced():
    key = jax.random.key(hvd.rank())
    for broadcast in hvd.broadcast, jax.jit(hvd.broadcast, static_argnums=1):
        assert broadcast({"key": key}, 1)["key"] == jax.random.key(1)
    with pytest.raises(TypeError, match="random key cannot be reduced"):
        hvd.allreduce([key])
    with pytest.raises(ValueError, match="a scalar has none"):
        hvd.allgather(key)
    with pytest.raises(TypeError, match=r"leaf \['name'\] is a str"):
        hvd.broadcast({"name": "text"}, 0)


def test_large_arrays_with_compression():
    own = jnp.full(2**22, 1 + 2**-12 + hvd.rank())
    result = jax.jit(lambda x: hvd.allreduce(x, compression=hvd.Compression.fp16))(own)
    assert (result.dtype, np.unique(result).tolist()) == (np.float32, [2])


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_trees_with_equal_shapes_but_other_paths_fail_on_all_ranks(transform):
    key = "b" if hvd.rank() == 1 else "a"
    for collective in hvd.allreduce, hvd.allgather, hvd.alltoall, lambda x: hvd.broadcast(x, 0):
        with pytest.raises(RuntimeError, match=rf"Mismatched.*leaves \['{key}'\]"):
            finish(transform(collective), {key: np.ones(3, "float32")})
    assert jax.jit(hvd.allreduce)(float(hvd.rank())) == 1


def test_a_batch_or_a_derivative_never_pairs_with_a_plain_call_of_its_shape():
    x, is_odd = jnp.ones(3), hvd.rank() == 1
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched"):
        (jax.vmap(hvd.allreduce) if is_odd else hvd.allreduce)(x)
    result, backward = jax.vjp(hvd.allreduce, x)
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched"):
        (backward if is_odd else hvd.allreduce)(result)


def test_a_compiled_allgather_of_uneven_rows_fails_even_where_the_total_fits():
    with pytest.raises(RuntimeError, match=rf"Mismatched.*gather to \[{3 * hvd.rank() + 3}\] rows"):
        finish(jax.jit(hvd.allgather), np.ones(hvd.rank() + 1))
    assert jax.jit(hvd.allreduce)(float(hvd.rank())) == 1


def test_an_eager_call_waits_for_a_compiled_one_and_raises_its_error_once():
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: y @ x, x))
    good = jax.jit(lambda x: hvd.allreduce(x[0, :1], op=hvd.Sum))
    bad = jax.jit(lambda x: hvd.allreduce(x[0, : 1 + hvd.rank()]))
    for _ in range(2):  # At first, compiling hides the time that `slow` takes.
        # Only on rank 0 is the compiled call still waiting for its input.
        result = good(slow(jnp.eye(300)) if hvd.rank() == 0 else jnp.eye(300))
        assert (hvd.allreduce(jnp.full(1, 10.0), op=hvd.Sum)[0], result[0]) == (30, 3)
        with pytest.raises(RuntimeError, match="Mismatched"):
            finish(bad, slow(jnp.eye(300)))
    assert jax.jit(hvd.allreduce)(float(hvd.rank())) == 1


def test_a_process_set_is_differentiated_among_its_members():
    rank, pair = hvd.rank(), hvd.add_process_set([0, 2])

    def loss(x):
        shares = hvd.reducescatter(hvd.allgather(x, process_set=pair), process_set=pair)
        return (rank + 1) * (shares.sum() + 10 * hvd.broadcast(x, 2, process_set=pair).sum())

    if pair.included():
        assert jax.jit(jax.grad(loss))(np.ones(1)).tolist() == [{0: 1, 2: 43}[rank]]
        hvd.barrier(pair)
    assert hvd.remove_process_set(pair)


def test_objects():
    assert hvd.broadcast_object({"rank": hvd.rank()}, 1) == {"rank": 1}
    assert hvd.allgather_object(hvd.rank()) == [0, 1, 2]
