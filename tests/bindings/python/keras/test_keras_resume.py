"""With --resume-dir, `fit` goes on in the middle of an epoch, at another size."""

import sys
from pathlib import Path

import pytest
from elastic_job import environment_in, told
from keras_stack import BACKENDS, environment_for, hvd, slow_except
from keras_training import STEPS, assert_close, descend, fit, make_model, sgd
from launcher_harness import HANG_GUARD, run

WORKER = Path(__file__).with_name("keras_elastic_worker.py")


@pytest.mark.parametrize("framework", slow_except(BACKENDS[-1]))
def test_fit_resumes_from_the_last_commit(tmp_path, framework):
    def job(ranks):
        options = f"-np={ranks}", f"--resume-dir={tmp_path / 'resume'}", "NEVER_GROWS=1"
        variables = {**environment_for(framework), **environment_in(tmp_path)}
        return run(*options, sys.executable, WORKER, env=variables, timeout=4 * HANG_GUARD)

    assert job(2).returncode != 0  # Rank 1 dies.
    result = job(1)
    assert result.returncode == 0, result.stderr.decode()
    start, (_, weights) = told(result)
    assert start == ("start", 0, 1, 1, 1)
    assert_close(weights, descend([*range(STEPS)] * 3))


@pytest.mark.usefixtures("on_keras")
def test_a_commit_between_the_passes_of_a_step_is_not_stored():
    model = make_model(hvd.DistributedOptimizer(sgd(), backward_passes_per_step=2))
    state = hvd.elastic.KerasState(model)
    for batch in range(3):
        fit(model, steps=slice(batch, batch + 1))
        state.commit()
        assert state._is_storable() == (batch == 1)
