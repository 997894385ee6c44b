"""Ludwig on Horovod. It looks for a Ray cluster by itself, so it runs in the test cluster."""

import json
import shlex
from importlib.metadata import version

import numpy as np
import pytest
from packaging.requirements import Requirement
from ray_cluster import RayCluster
from recipes import changed, recipe

RECIPE = recipe("Ludwig")
BACKEND = 'backend="horovod"'
DOUBLE_BATCH = changed(RECIPE, '"batch_size": 16', '"batch_size": 32')
OFFLINE = ("env", "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1", "CUDA_VISIBLE_DEVICES=")
TWO_RANKS = (*OFFLINE, "horovodrun", "-np", "2")
# A callback that runs on each rank. It records the rank's rows of each batch, and its weights.
OBSERVER = """
import json, os, torch
from ludwig.callbacks import Callback

class Observer(Callback):
    folder = os.getcwd()

    def on_train_start(self, *arguments, **options):
        # Otherwise the first ranks of two nodes race to create this folder, and one of them fails.
        os.makedirs("results/api_experiment_run/model/training_checkpoints", exist_ok=True)

    def on_trainer_train_setup(self, trainer, save_path, is_coordinator):
        self.steps = []
        trainer.model.register_forward_pre_hook(self.record)

    def record(self, model, arguments):
        if model.training:
            weights = torch.cat([each.detach().flatten() for each in model.parameters()])
            self.steps.append((arguments[0][0]["a"].tolist(), weights.tolist()))
            with open(f"{self.folder}/steps-{os.environ.get('HOROVOD_RANK', 0)}", "w") as file:
                json.dump(self.steps, file)
"""


@pytest.fixture(scope="module")
def cluster():
    with RayCluster(resolves_to_own_address=True) as cluster:
        yield cluster


def train(cluster, launcher, backend=BACKEND, source=RECIPE):
    """For each rank, a list of its rows and its weights before each step."""
    source = changed(source, BACKEND, f"{backend}, callbacks=[Observer()]")
    folder, _ = cluster.run_script(OBSERVER + source, *launcher)
    return [json.loads(each.read_text()) for each in sorted(folder.glob("steps-*"))]


def assert_equal_to_one_process(ranks, alone):
    assert [len(each) for each in (*ranks, alone)] == [16] * 3
    assert alone[0][1] != alone[-1][1]
    for (rows, expected), first, second in zip(alone, *ranks):
        assert len(set(rows)) == 32
        assert sorted(first[0] + second[0]) == sorted(rows)
        assert first[1] == second[1]
        np.testing.assert_allclose(first[1], expected, atol=1e-5)


@pytest.fixture(scope="module")
def one_process(cluster):
    (steps,) = train(cluster, OFFLINE, 'backend="local"', DOUBLE_BATCH)
    return steps


def test_the_page_names_the_versions_that_are_tested():
    pip, install, *words = shlex.split(recipe("Ludwig", "sh").replace("\\\n", ""))
    assert (pip, install) == ("pip", "install")
    for each in map(Requirement, words):
        assert version(each.name) in each.specifier, each


def test_the_recipe_equals_one_process(cluster, one_process):
    assert_equal_to_one_process(train(cluster, TWO_RANKS), one_process)


def test_with_the_local_backend_each_rank_trains_alone_on_all_the_data(cluster, one_process):
    own_folder = "os.chdir(__import__('tempfile').mkdtemp())\n"  # For its results.
    ranks = train(cluster, TWO_RANKS, 'backend="local"', own_folder + DOUBLE_BATCH)
    assert ranks == [one_process] * 2


def test_its_default_backend_is_horovod_only_without_a_ray_cluster(cluster):
    source = "from ludwig.backend import create_backend; print(type(create_backend(None)))"
    assert "RayBackend" in cluster.run_script(source, *TWO_RANKS)[1]
    without_ray = cluster.hosts[1]
    assert "HorovodBackend" in without_ray.check(*TWO_RANKS, "python", "-c", source)


def test_its_ray_backend_trains_through_horovod(cluster):
    cluster.resize(2)
    options = {"strategy": "horovod", "num_workers": 2, "use_gpu": False}
    backend = {"type": "ray", "trainer": options}
    source = changed(RECIPE, "training_set=", "dataset=")
    first, second = train(cluster, OFFLINE, f"backend={backend}", source)
    # Ray deals the rows out anew in each run, so one process cannot repeat this.
    assert len(first) == len(second) >= 10
    assert first[0][1] != first[-1][1]
    for (rows, weights), (other_rows, other_weights) in zip(first, second):
        assert set(rows).isdisjoint(other_rows)
        assert weights == other_weights
