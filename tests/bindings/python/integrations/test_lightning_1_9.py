"""PyTorch Lightning 1.9, the last version with a Horovod strategy."""

import pytest
from doc_snippets import run_on_ranks
from recipes import (
    OBSERVER,
    assert_trained_alone,
    assert_trained_together,
    changed,
    observed_steps,
    recipe,
)

RECIPE = recipe("Lightning 1.9")
STRATEGY = 'strategy="horovod"'


@pytest.mark.parametrize("strategy", [STRATEGY, "strategy=None"])
def test_the_recipe_equals_one_process_with_twice_the_rate(tmp_path, strategy):
    run_on_ranks(tmp_path, OBSERVER, "observe()", changed(RECIPE, STRATEGY, strategy))
    assert_trained_together(observed_steps(tmp_path), steps=8, rate=0.1)
    assert len(list(tmp_path.rglob("*.ckpt"))) == 1


def test_with_accumulation_it_steps_after_every_batch_and_the_ranks_stay_equal(tmp_path):
    source = changed(RECIPE, STRATEGY, f"{STRATEGY}, accumulate_grad_batches=2")
    run_on_ranks(tmp_path, OBSERVER, "observe()", source)
    first, second = ([tuple(weights) for _, weights in each] for each in observed_steps(tmp_path))
    assert first == second
    assert len(set(first)) == 8


def test_with_the_strategy_of_one_device_each_rank_trains_alone(tmp_path):
    source = changed(RECIPE, STRATEGY, "strategy=pl.strategies.SingleDeviceStrategy()")
    run_on_ranks(tmp_path, OBSERVER, "observe()", source)
    assert_trained_alone(observed_steps(tmp_path), rate=0.05)
