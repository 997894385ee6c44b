"""What only Keras 3 has: `apply`, `stateless_apply`, and the PyTorch and JAX backends."""

import numpy as np
import pytest
from keras_stack import hvd, jax, keras, torch
from keras_training import (
    IN_PAIRS,
    STEPS,
    CountingCompressor,
    X,
    Y,
    assert_close,
    assert_trained,
    descend,
    fit,
    fit_alone,
    gradients_of,
    make_model,
    sgd,
    values_of,
)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.usefixtures("on_keras")
def test_apply_reduces_once_for_each_update(passes):
    model, compression = make_model(), CountingCompressor()
    optimizer = hvd.DistributedOptimizer(
        sgd(), compression=compression, backward_passes_per_step=passes
    )
    optimizer.build(model.weights)
    for x, y in zip(X[:, hvd.rank()], Y[:, hvd.rank()]):
        gradients = gradients_of(model.get_weights(), x, y)
        optimizer.apply([keras.ops.convert_to_tensor(each) for each in gradients])
    assert_trained(model, descend(IN_PAIRS, factor=2) if passes == 2 else descend())
    assert compression.count == 2 * STEPS // passes


@pytest.mark.usefixtures("on_quickest_keras")
def test_adam_with_accumulation_equals_adam_on_the_combined_batch():
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    model = make_model(hvd.DistributedOptimizer(keras.optimizers.Adam(0.05), **options))
    fit(model)
    assert_trained(model, fit_alone(make_model(keras.optimizers.Adam(0.05)), passes=2))


@pytest.mark.usefixtures("on_one_keras")
def test_the_accumulation_of_keras_works_but_not_together_with_ours():
    plain = keras.optimizers.SGD(0.125, 0.5, gradient_accumulation_steps=2)
    model = make_model(hvd.DistributedOptimizer(plain))
    fit(model)
    assert_trained(model, descend(IN_PAIRS))
    with pytest.raises(ValueError, match="Use either"):
        hvd.DistributedOptimizer(plain, backward_passes_per_step=2)


@pytest.mark.usefixtures("on_one_keras")
def test_gradients_that_do_not_fit_the_variables_are_refused():
    optimizer, variable = hvd.DistributedOptimizer(sgd(), op=hvd.Sum), keras.Variable(0.0)
    with pytest.raises(ValueError, match="1 gradients for 0 variables"):
        optimizer.apply([keras.ops.ones(())])
    variable.overwrite_with_gradient = True
    with pytest.raises(ValueError, match="float8"):
        optimizer.apply([keras.ops.ones(())], [variable])


@pytest.mark.usefixtures("on_torch_keras")
def test_on_pytorch_each_rank_may_lack_other_gradients():
    variables = [keras.Variable(1.0) for _ in range(3)]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, weight_decay=0.25))
    gradients = [keras.ops.ones(()) if at == hvd.rank() else None for at in range(3)]
    with pytest.warns(UserWarning, match="Gradients do not exist"), torch.no_grad():
        optimizer.apply(gradients, variables)
    assert_close(values_of(variables), [0.25, 0.25, 1])


@pytest.mark.slow
@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.usefixtures("on_torch_keras")
def test_on_pytorch_the_step_can_be_compiled(passes):
    optimizer = hvd.DistributedOptimizer(sgd(), backward_passes_per_step=passes)
    model = make_model(optimizer, jit_compile=True)
    fit(model)
    assert_trained(model, descend(IN_PAIRS, factor=2) if passes == 2 else descend())


@pytest.mark.usefixtures("on_jax_keras")
def test_on_jax_a_compiled_loop_of_the_user_reduces_gradients_and_values():
    model, optimizer, traces = make_model(), hvd.DistributedOptimizer(sgd()), []
    optimizer.build(model.weights)

    @jax.jit
    def step(weights, state, x, y):
        traces.append(None)
        loss, gradients = jax.value_and_grad(lambda w: ((x @ w[0] + w[1] - y) ** 2).mean())(weights)
        return (*optimizer.stateless_apply(state, gradients, weights), hvd.allreduce(loss))

    weights, state = ([each.value for each in owner.variables] for owner in (model, optimizer))
    for x, y in zip(X[:, hvd.rank()], Y[:, hvd.rank()]):
        weights, state, loss = step(weights, state, x, y)
    kernel, bias = descend(range(STEPS - 1))
    assert_close([*weights, loss], [*descend(), ((X[-1] @ kernel + bias - Y[-1]) ** 2).mean()])
    assert len(traces) == 1
    assert jax.jit(lambda value: hvd.broadcast(value, 1))(hvd.rank()) == 1
    assert jax.jit(hvd.allgather)(np.int32([hvd.rank()])).tolist() == [0, 1]


@pytest.mark.usefixtures("on_jax_keras")
def test_on_jax_compiled_steps_that_lack_different_gradients_raise():
    weights = [keras.Variable(1.0, name=name) for name in "ab"]
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer.build(weights)
    state, values = ([each.value for each in some] for some in (optimizer.variables, weights))
    gradients = [each if at == hvd.rank() else None for at, each in enumerate(values)]
    with pytest.raises(Exception, match=f"On this rank, '{'ba'[hvd.rank()]}' have none"):
        jax.block_until_ready(jax.jit(optimizer.stateless_apply)(state, gradients, values))
    assert hvd.allreduce(1.0) == 1


@pytest.mark.usefixtures("on_jax_keras")
def test_on_jax_large_gradients_pass_through_the_host():
    dense = keras.layers.Dense(1000, kernel_initializer="zeros", use_bias=False)
    model = keras.Sequential([keras.Input((1000,)), dense])
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0)), lambda _, y: y.sum())
    model.fit(np.full((20, 1000), hvd.rank(), "float32"), np.zeros(20), batch_size=1, verbose=0)
    assert_trained(model, [np.full((1000, 1000), -10)])
