"""Ray Train's HorovodTrainer, in the test cluster."""

import textwrap

import pytest
from ray_cluster import RayCluster
from recipes import (
    OBSERVER,
    assert_trained_alone,
    assert_trained_together,
    changed,
    observed_steps,
    recipe,
)

RECIPE = recipe("Ray Train")
FIRST_VERSION = ("env", "RAY_TRAIN_V2_ENABLED=0")


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(resolves_to_own_address=True) as cluster:
        yield cluster


def fit(cluster, nodes, body, source=RECIPE, options=""):
    """Runs the recipe with a worker on each node, or two on one. `body` may call its `train`."""
    cluster.resize(nodes)
    definitions, _, _ = source.rpartition("HorovodTrainer(")
    strategy = "STRICT_SPREAD" if nodes == 2 else "PACK"
    # Ray Train's own actor takes no CPU here, so that one node has room for both workers.
    script = f"""
import os, signal, subprocess, time, traceback
from ray.air import FailureConfig, RunConfig, session
from ray.train.horovod import HorovodConfig
folder = os.getcwd()
def body():
{textwrap.indent(textwrap.dedent(body), "    ")}
scaling = ScalingConfig(
    num_workers=2, trainer_resources={{"CPU": 0}}, placement_strategy="{strategy}"
)
try:
    HorovodTrainer(body, scaling_config=scaling, {options}).fit()
    print("fit has succeeded")
except Exception:
    traceback.print_exc()
# The job's launcher must end with the training, and not only with this program.
deadline = time.monotonic() + 60
while subprocess.run("grep -qsx horovodrun /proc/*/comm", shell=True).returncode == 0:
    assert time.monotonic() < deadline
    time.sleep(0.1)
"""
    return cluster.run_script(OBSERVER + definitions + script, *FIRST_VERSION)


def test_without_the_distributed_optimizer_each_rank_trains_alone(cluster):
    source = changed(RECIPE, "hvd.DistributedOptimizer(", "(lambda plain, _: plain)(")
    folder, _ = fit(cluster, 1, "observe(folder); train()", source)
    assert_trained_alone(observed_steps(folder))


def test_an_exception_is_raised_while_the_other_rank_waits(cluster):
    body = """
        hvd.init()
        if hvd.rank() == 1:
            raise KeyError("no such digit")
        hvd.barrier()
    """
    _, output = fit(cluster, 1, body)
    assert "fit has succeeded" not in output
    assert "KeyError: 'no such digit'" in output


def test_a_stall_names_the_missing_rank_with_settings_from_the_runtime_environment(cluster):
    settings = {f"HOROVOD_STALL_{name}_TIME_SECONDS": "2" for name in ("CHECK", "SHUTDOWN")}
    source = f"import ray\nray.init(runtime_env=dict(env_vars={settings}))\n{RECIPE}"
    body = """
        hvd.init()
        if hvd.rank() == 1:
            time.sleep(600)
        hvd.allreduce(torch.ones(1), name="lonely")
    """
    _, output = fit(cluster, 1, body, source)
    assert "fit has succeeded" not in output
    assert "shut down: rank 0 waits for rank 1 in ALLREDUCE 'allreduce.lonely'" in output


def test_a_worker_without_the_jobs_secret_is_refused(cluster):
    body = """
        if session.get_world_rank() == 1:
            os.environ["HOROVOD_SECRET"] = "that of another job"
        hvd.init()
    """
    _, output = fit(cluster, 1, body)
    assert "fit has succeeded" not in output
    assert "it refused our secret" in output


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_recipe_equals_one_process(cluster, nodes):
    body = f"""
        observe(folder)
        train()
        assert (hvd.rank(), hvd.cross_size()) == (session.get_world_rank(), {nodes})
    """
    folder, output = fit(cluster, nodes, body)
    assert "fit has succeeded" in output, output
    assert "horovodrun" not in output
    assert_trained_together(observed_steps(folder), steps=4)


def test_the_recipe_runs_as_it_is(cluster):
    cluster.resize(2)
    source = changed(RECIPE, "HorovodTrainer(train", "result = HorovodTrainer(train")
    _, output = cluster.run_script(source + "print('error:', result.error)", *FIRST_VERSION)
    assert "error: None" in output


def test_after_a_workers_death_ray_train_starts_a_new_job(cluster):
    body = """
        hvd.init()
        is_first = not os.path.exists(f"{folder}/tried")
        hvd.barrier()
        if is_first and hvd.rank() == 1:
            open(f"{folder}/tried", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        hvd.barrier()
        observe(folder)
        train()
    """
    options = "run_config=RunConfig(failure_config=FailureConfig(max_failures=1))"
    options += ", horovod_config=HorovodConfig(nics={'eth0'})"
    folder, output = fit(cluster, 2, body, options=options)
    # On Ray 2.3, `fit` raises the first job's error even after the second has finished.
    assert_trained_together(observed_steps(folder), steps=4)
    assert "The actor died unexpectedly" in output
