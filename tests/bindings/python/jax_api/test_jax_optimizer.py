"""Training with optax and Flax, against one process on the combined batch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from numpy.testing import assert_allclose

import horovod.jax as hvd

pytestmark = pytest.mark.usefixtures("on_jax")

OPTIMIZERS = {
    "clipping": lambda: optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(0.1)),
    "accumulation": lambda: optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2),
    "plateau": lambda: optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(patience=1)),
    "finite": lambda: optax.apply_if_finite(optax.adam(0.1), 3),
}


def batches(steps=6):
    """Indexed by step and row. Each rank takes two of the six rows, whose last column is y."""
    return np.random.default_rng(0).normal(size=(steps, 6, 4)).astype("float32")


def own(rows):
    return rows[..., 2 * hvd.rank() : 2 * hvd.rank() + 2, :]


def weights(seed=0):
    return {"w": np.random.default_rng(seed).normal(size=3).astype("float32"), "b": np.float32(0)}


def loss_of(params, rows):
    return jnp.mean((rows[:, :3] @ params["w"] + params["b"] - rows[:, 3]) ** 2)


def step(optimizer, carry, rows):
    params, state = carry
    loss, gradients = jax.value_and_grad(loss_of)(params, rows)
    updates, state = optimizer.update(gradients, state, params, value=loss)
    return (optax.apply_updates(params, updates), state), None


def train(optimizer, params, data):
    carry = params, optimizer.init(params)
    return jax.lax.scan(functools.partial(step, optimizer), carry, data)[0]


def assert_same_trees(actual, expected):
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-5), actual, expected)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_weights_and_the_state_are_those_of_one_process(kind):
    data = batches()
    if kind == "finite":
        data[2, 0, 0] = np.nan  # Only rank 0 has this row.
    distributed = hvd.DistributedOptimizer(OPTIMIZERS[kind]())
    result = train(distributed, hvd.broadcast(weights(hvd.rank()), 0), own(data))
    assert_same_trees(result, train(OPTIMIZERS[kind](), weights(), data))


def test_eager_steps_with_a_sum_or_a_predivide_factor():
    gradients = {"w": np.float32([hvd.rank(), 1])}
    for options, expected in [
        ({"op": hvd.Sum, "compression": hvd.Compression.bf16}, [-3, -3]),
        ({"gradient_predivide_factor": 4}, [-1, -1]),
    ]:
        optimizer = hvd.DistributedOptimizer(optax.sgd(1), **options)
        updates, _ = optimizer.update(gradients, optimizer.init(gradients))
        assert (updates["w"].dtype, updates["w"].tolist()) == (np.float32, expected)
    with pytest.raises(ValueError, match="op must be"):
        hvd.DistributedOptimizer(optax.sgd(1), op=hvd.Max)


def test_an_ensemble_under_vmap_and_a_gradient_through_training():
    data, rates = batches(2), np.float32([0.1, 0.2])

    def final_loss(wrap, share, rate):
        params, _ = train(wrap(optax.sgd(rate)), weights(), share(data))
        return loss_of(params, share(data)[0])

    def run(*how):
        return jax.jit(jax.vmap(jax.value_and_grad(functools.partial(final_loss, *how))))(rates)

    together = hvd.allreduce(run(hvd.DistributedOptimizer, own))
    assert_same_trees(together, run(lambda x: x, lambda x: x))


def test_a_line_search_is_refused_with_advice_that_works():
    rows, params = batches(1)[0], weights()
    with pytest.raises(NotImplementedError, match=r"allreduce\(loss\(hvd.allreduce\(p\)\)\)"):
        hvd.DistributedOptimizer(optax.lbfgs()).update(params, (), params, value_fn=loss_of)
    advised = jax.value_and_grad(lambda p: hvd.allreduce(loss_of(hvd.allreduce(p), own(rows))))
    assert_same_trees(jax.jit(advised)(params), jax.jit(jax.value_and_grad(loss_of))(params, rows))


def test_flax_nnx_and_a_train_state():
    def fit(wrap, seed, data):
        model = nnx.Linear(3, 1, rngs=nnx.Rngs(seed))
        nnx.update(model, hvd.broadcast(nnx.state(model, nnx.Param), 0))
        optimizer = nnx.Optimizer(model, wrap(optax.adam(0.1)), wrt=nnx.Param)

        @nnx.jit
        def learn(model, optimizer, rows):
            gradients = nnx.grad(lambda m: jnp.mean((m(rows[:, :3]) - rows[:, 3:]) ** 2))(model)
            optimizer.update(model, gradients)

        for rows in data:
            learn(model, optimizer, rows)
        return nnx.state(model)

    together = fit(hvd.DistributedOptimizer, hvd.rank(), own(batches()))
    assert_same_trees(together, fit(lambda x: x, 0, batches()))
    # Its structure holds functions, whose addresses differ between ranks.
    state = TrainState.create(apply_fn=loss_of, params=weights(hvd.rank()), tx=optax.sgd(1))
    assert_same_trees(hvd.broadcast(state, 1).params, weights(1))


def test_a_forgotten_broadcast_is_reported_at_the_first_step():
    optimizer, params = hvd.DistributedOptimizer(optax.sgd(0.1)), weights(hvd.rank() // 2)
    report = r"step 1, the tensor 'params\['w'\]' on rank 2 .* forgotten broadcast.*hvd.broadcast\("
    with pytest.raises(hvd.HorovodInternalError, match=report):
        optimizer.update(weights(), optimizer.init(params), params)


def test_drift_in_a_compiled_loop_is_reported():
    optimizer = hvd.DistributedOptimizer(optax.sgd(0.0))

    def drift(carry, at):
        (params, state), _ = step(optimizer, carry, own(batches(1)[0]))
        return ({**params, "b": params["b"] + (at == 50) * hvd.rank()}, state), None

    def run():
        jax.lax.scan(drift, (weights(), optimizer.init(weights())), np.arange(170))
        hvd.barrier()  # The loop may fail after it has returned.

    with pytest.raises(RuntimeError, match=r"step 162, the tensor 'params\['b'\]' on ranks 1-2"):
        run()


def test_a_learning_rate_that_differs_is_reported():
    inner = optax.inject_hyperparams(optax.sgd)(learning_rate=1.0 + hvd.rank())
    optimizer = hvd.DistributedOptimizer(inner)
    with pytest.raises(hvd.HorovodInternalError, match=r"opt_state.hyperparams\['learning_rate'\]"):
        optimizer.update(weights(), optimizer.init(weights()))


def test_a_step_that_one_rank_skips_does_not_pair_with_another_call():
    optimizer = optax.apply_if_finite(hvd.DistributedOptimizer(optax.sgd(1)), 3)
    gradient = np.float32(np.nan if hvd.rank() == 1 else 1)
    state = optimizer.init(gradient)
    with pytest.raises(RuntimeError, match="Mismatched"):
        jax.block_until_ready(hvd.allreduce(optimizer.update(gradient, state)[0]))


def test_ranks_with_less_data_join_and_count_as_zeros():
    optimizer, data = hvd.DistributedOptimizer(optax.sgd(0.1)), batches(3)
    carry, compiled = (weights(), optimizer.init(weights())), jax.jit(step, static_argnums=0)
    for rows in data[: hvd.rank() + 1]:
        carry, _ = compiled(optimizer, carry, own(rows))
    last = hvd.join()
    expected = weights()
    for at, rows in enumerate(data):
        gradients = jax.jit(jax.grad(loss_of))(expected, rows[2 * at :])
        expected = {key: expected[key] - 0.1 * (3 - at) / 3 * gradients[key] for key in expected}
    assert last == 2
    assert_same_trees(hvd.broadcast(carry[0], last), expected)


def test_a_rank_outside_the_process_set_trains_alone():
    pair = hvd.add_process_set([0, 1])
    optimizer, gradient = hvd.DistributedOptimizer(optax.sgd(1), process_set=pair), 1.0 * hvd.rank()
    update, _ = jax.jit(optimizer.update)(gradient, optimizer.init(gradient))
    assert update == [-0.5, -0.5, -2][hvd.rank()]
    assert hvd.remove_process_set(pair)
