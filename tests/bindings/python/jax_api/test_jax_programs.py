"""Whole programs: the life cycle, the guide's snippets and the Flax example."""

import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from doc_snippets import snippets
from flax import nnx
from launcher_harness import CHECKOUT
from own_job import run_on_two_ranks

import horovod.jax as hvd

EXAMPLE = CHECKOUT / "examples" / "flax_mnist.py"


@pytest.mark.usefixtures("on_jax")
def test_a_compiled_function_sees_the_rank_of_a_later_init():
    launched, function = hvd.rank(), jax.jit(lambda: hvd.allgather(np.int32([hvd.rank()])))
    for order in [2, 1, 0], None:
        assert function().tolist() == [0, 1, 2]
        hvd.shutdown()
        hvd.init(order)
        assert hvd.rank() == (2 - launched if order else launched)


def test_steps_that_are_still_running_finish_before_shutdown_and_before_exit():
    result = run_on_two_ranks(
        """
        import jax, jax.numpy as jnp, horovod.jax as hvd

        @jax.jit
        def step(x):
            total = hvd.allreduce(x[0, 0], op=hvd.Sum)
            jax.debug.callback(lambda value: print(value, flush=True), total, ordered=True)

        slow = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, y: y @ x, x))
        hvd.init()
        bad = jax.jit(lambda x: hvd.allreduce(x[hvd.rank() :])).lower(jnp.eye(400)).compile()
        step(slow(jnp.eye(400)))
        hvd.shutdown()
        hvd.init()
        step(slow(jnp.eye(400)))
        bad(slow(jnp.eye(400)))
        """,
        JAX_PLATFORMS="cpu",
    )
    assert result.stdout.count(b"2.0") == 4, result.stderr
    # If its input is ready by chance, the last call raises its error at once.
    report = b"Mismatched" if result.returncode else b"WARNING: A compiled function has failed: Mis"
    assert report in result.stderr


@pytest.mark.usefixtures("on_jax")
def test_the_guide():
    rank = hvd.rank()
    training, with_nnx, with_numpy = snippets("guides/jax.md", "python")
    names = {
        "params": np.float32(rank),
        "loss_of": lambda params, batch: (params - batch) ** 2,
        "share_of_data": [rank + 1.0],
        "model": nnx.Linear(2, 2, rngs=nnx.Rngs(rank)),
        "labels": [rank, 9],
    }
    for snippet in training, with_nnx, with_numpy:
        exec(snippet, names)
    assert names["loss"] == pytest.approx((1 + 4 + 9) / 3)
    assert names["params"] == pytest.approx(1e-3, rel=1e-3)
    assert np.array_equal(names["model"].kernel, nnx.Linear(2, 2, rngs=nnx.Rngs(0)).kernel)
    assert names["counts"].tolist() == [1, 1, 1, 0, 0, 0, 0, 0, 0, 3]
    assert (names["finished"].shape, names["finished"].dtype) == ((3,), "M8[s]")


@pytest.mark.usefixtures("on_jax")
def test_the_example_reaches_85_percent_in_two_epochs():
    arguments, output = [str(EXAMPLE), "--epochs", "2"], io.StringIO()
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(output):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    found = re.findall(r"Accuracy on 1000 held-out images: ([\d.]+)%", output.getvalue())
    assert [float(each) >= 85 for each in found] == ([True] if hvd.rank() == 0 else [])
