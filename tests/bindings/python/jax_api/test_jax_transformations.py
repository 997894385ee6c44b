"""Each collective under JAX's transformations, against one process that has all ranks' inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import horovod.jax as hvd

pytestmark = pytest.mark.usefixtures("on_jax")

SCALES = {"prescale_factor": 0.5, "postscale_factor": 3}
# For each: the call on a rank, and the result of rank r from the stacked inputs of all ranks.
CASES = {
    "average": (lambda x: hvd.allreduce(x, **SCALES), lambda xs, r: 1.5 * xs.mean(0)),
    "sum": (lambda x: hvd.allreduce(x, op=hvd.Sum), lambda xs, r: xs.sum(0)),
    "max": (lambda x: hvd.allreduce(x, op=hvd.Max), lambda xs, r: xs.max(0)),
    "min": (lambda x: hvd.allreduce(x, op=hvd.Min), lambda xs, r: xs.min(0)),
    "product": (
        lambda x: hvd.allreduce(x, op=hvd.Product, **SCALES),
        lambda xs, r: 3 * (xs / 2).prod(0),
    ),
    "allgather": (hvd.allgather, lambda xs, r: xs.reshape(-1, 2)),
    "broadcast": (lambda x: hvd.broadcast(x, 1), lambda xs, r: xs[1]),
    "alltoall": (hvd.alltoall, lambda xs, r: xs[:, 2 * r : 2 * r + 2].reshape(-1, 2)),
    "reducescatter": (
        lambda x: hvd.reducescatter(x[:5], **SCALES),
        lambda xs, r: 1.5 * xs[:, :5].mean(0)[2 * r : 2 * r + 2],
    ),
}


def of_all(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.5, 1.5, (3, *shape)).astype("float32")


def assert_close(actual, expected):
    assert np.shape(actual) == np.shape(expected)
    assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


def loss_of(result, rank):
    return jnp.sin(result * (rank + 1)).sum()


@pytest.mark.parametrize("case", CASES)
def test_values_derivatives_and_batches_are_those_of_one_process(case):
    (collective, reference), rank = CASES[case], hvd.rank()
    xs, directions, batches = of_all(6, 2), of_all(6, 2, seed=1), of_all(6, 2, 4)

    def everything(function, loss, x, direction, batch):
        gradient = jax.grad(loss)
        return (
            function(x),
            jax.jvp(function, (x,), (direction,))[1],
            jax.vmap(function, in_axes=-1)(batch),
            # The gradient, and the product of the Hessian with a vector.
            *jax.jvp(gradient, (x,), (direction,)),
            jax.grad(lambda x: jnp.vdot(gradient(x), direction))(x),
            jax.vmap(gradient, in_axes=-1, out_axes=-1)(batch),
        )

    def total_loss(xs):
        return sum(loss_of(reference(xs, each), each) for each in range(3))

    alone = functools.partial(everything, lambda xs: reference(xs, rank), total_loss)
    together = functools.partial(everything, collective, lambda x: loss_of(collective(x), rank))
    expected = jax.jit(alone)(xs, directions, batches)
    expected = [*expected[:3], *(np.asarray(each)[rank] for each in expected[3:])]
    results = jax.jit(together)(xs[rank], directions[rank], batches[rank])
    for result, value in zip(results, expected):
        assert_allclose(result, value, rtol=1e-3, atol=1e-3)
    assert_close(collective(jnp.asarray(xs[rank])), expected[0])


def test_grad_and_vmap_work_without_jit_and_around_it():
    rank, xs = hvd.rank(), of_all(2, 2)
    for gather in hvd.allgather, jax.jit(hvd.allgather):
        gradient = jax.grad(lambda x, gather=gather: (rank + 1.0) * gather(x).sum())(xs[rank])
        assert_close(gradient, np.full((2, 2), 6))
        assert_close(jax.vmap(gather)(xs[rank]), np.concatenate(xs, axis=1))


def test_a_tree_with_integers_and_with_leaves_that_are_not_batched_or_differentiated():
    rank, xs = hvd.rank(), of_all(4, 1)

    def loss(x):
        tree = hvd.allgather({"count": jnp.array([rank]), "fixed": jnp.ones(2), "x": x})
        return (tree["x"] * tree["count"]).sum() * tree["fixed"].sum()

    assert_close(jax.jit(jax.vmap(jax.grad(loss)))(xs[rank]), np.full((4, 1), 3 * 6 * rank))


def test_a_loop_with_a_collective_has_the_gradient_of_one_process():
    rank, xs, weights = hvd.rank(), of_all(4, 2), of_all(2, seed=2)

    def loss(mean, weight, steps):
        def step(state, x):
            # JAX may move the second mean out of the loop, since its input never changes.
            return jnp.tanh(mean(state * weight) + x) * mean(weight), None

        return jax.lax.scan(step, jnp.ones_like(weight), steps)[0].sum()

    alone = functools.partial(loss, lambda x: x.mean(0, keepdims=True) + 0 * x)
    expected = jax.jit(jax.grad(alone))(weights, xs.swapaxes(0, 1))
    together = jax.jit(jax.grad(functools.partial(loss, hvd.allreduce)))
    assert_close(together(weights[rank], xs[rank]), expected[rank])


def test_a_result_that_only_some_ranks_use_is_still_computed_and_differentiated():
    rank = hvd.rank()

    def loss(x):
        unused, total = hvd.allreduce(7 * x), hvd.allreduce(x, op=hvd.Sum)
        return 5 * total + 0 * unused if rank == 0 else x

    for function in jax.grad(loss), jax.jit(jax.grad(loss)), jax.grad(jax.jit(loss)):
        assert function(1.0) == (5 if rank == 0 else 6)


def test_independent_collectives_keep_their_order_and_constants_are_sent_at_each_call():
    rank = hvd.rank()

    @jax.jit
    def step(matrix):
        # On each rank, another input is ready last.
        slow = jnp.linalg.matrix_power(matrix, 64)[0, 0]
        inputs = [(slow if at == rank else 1.0) * 10**at for at in range(3)]
        hvd.barrier()
        return [hvd.allreduce(each, op=hvd.Sum) for each in inputs]

    for _ in range(3):
        results = step(np.eye(200, dtype="float32"))
        assert hvd.allreduce(1000.0, op=hvd.Sum) == 3000
        assert results == [3, 30, 300]
    # Only rank 0 compiles, so its constant must not be sent as it traces.
    function = jax.jit(lambda: hvd.allreduce(1.0)) if rank == 0 else lambda: hvd.allreduce(4.0)
    assert [function(), function()] == [3, 3]


def test_messages_in_a_compiled_loop_and_under_vmap():
    rank = hvd.rank()

    def pass_on(tree):
        hvd.send(tree, (rank + 1) % 3)
        return hvd.recv(tree, (rank - 1) % 3)

    tree = {"number": jnp.int32(rank), "row": jnp.full(2, rank / 2)}
    twice = jax.jit(lambda tree: jax.lax.fori_loop(0, 2, lambda _, x: pass_on(x), tree))(tree)
    assert twice["number"] == (rank - 2) % 3
    assert twice["row"].tolist() == [(rank - 2) % 3 / 2] * 2
    assert jax.vmap(pass_on)(np.arange(2) + rank).tolist() == [(rank - 1) % 3, (rank - 1) % 3 + 1]


def test_a_received_array_is_a_constant_for_grad():
    rank = hvd.rank()

    def loss(x):
        hvd.send(jax.lax.stop_gradient(x), (rank + 1) % 3)
        return x * hvd.recv(x, (rank - 1) % 3)

    for function in jax.grad(loss), jax.jit(jax.grad(loss)), jax.grad(jax.jit(loss)):
        assert function(rank + 1.0) == (rank - 1) % 3 + 1


def test_what_a_transformation_cannot_do_is_refused():
    x = jnp.ones(3)

    def receive_in_loop(weight):
        return jax.lax.scan(lambda y, _: (y * hvd.recv(1.0, 0), None), weight, None, 2)[0]

    def adasum(x):
        return hvd.allreduce(x, op=hvd.Adasum)

    def branch(x):
        return jax.lax.cond(x > 0, hvd.allreduce, lambda x: x, x)

    for message, call in {
        "known only as it runs": lambda: jax.jit(lambda x: hvd.alltoall(x, [1, 1, 1]))(x),
        "Adasum would mix": lambda: jax.vmap(adasum)(x),
        "Adasum has no derivative": lambda: jax.jit(jax.grad(adasum))(1.0),
        "No gradient comes back": lambda: jax.jit(jax.grad(lambda x: hvd.send(x, 0) or x))(1.0),
        "might run them only once": lambda: jax.grad(receive_in_loop)(1.0),
        "allgather_object cannot be compiled": jax.jit(lambda: hvd.allgather_object(1)),
        "join cannot be compiled": jax.jit(hvd.join),
        "vmap-of-cond": lambda: jax.vmap(branch)(x),
        "Effects not supported": lambda: jax.grad(jax.checkpoint(hvd.allreduce))(1.0),
    }.items():
        with pytest.raises(NotImplementedError, match=message):
            call()
    assert hvd.allreduce(1, op=hvd.Sum) == 3
