"""DeePMD-kit as PyPI has it, in the test cluster's Slurm."""

import json
import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from lab import HOME, Cluster
from lab.host import UID
from lab.slurm import start_slurm
from morse_gas import describe_training, write_system
from mpi_libraries import VENDORS, mpi_variables

HANG_GUARD = 600
ONE_TASK = ("srun", "-n1")
TWO_RANKS = ("horovodrun", "-np", "2")
ONE_THREAD = dict.fromkeys(
    ["OMP_NUM_THREADS", "DP_INTRA_OP_PARALLELISM_THREADS", "DP_INTER_OP_PARALLELISM_THREADS"], "1"
)
LAST_WORDS = "finished training"


class Project:
    """A folder of the user's, with an input.json."""

    def __init__(self, host, name, steps, vendor="Open MPI"):
        self.host, self.folder, self.vendor = host, host.path(name), vendor
        self.folder.mkdir()
        os.chown(self.folder, UID, UID)
        self.configure(describe_training(HOME, steps))

    def configure(self, settings):
        (self.folder / "input.json").write_text(json.dumps(settings))

    def run(self, *command, **variables):
        """Returns all the output of a command that must succeed."""
        variables = {**ONE_THREAD, **mpi_variables(self.vendor), **variables}
        result = subprocess.run(
            **self.host.command(*command, cwd=f"{HOME}/{self.folder.name}", variables=variables),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=HANG_GUARD,
            check=False,
        )
        assert result.returncode == 0, result.stdout
        assert "lack of horovod" not in result.stdout
        return result.stdout

    def read(self, name):
        return (self.folder / name).read_text()


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


@pytest.fixture(scope="module")
def host():
    with Cluster(1, sshd=False) as cluster:
        start_slurm(cluster.hosts)
        (first,) = cluster.hosts
        write_system(first.path("training"), frames=200, seed=0)
        write_system(first.path("held-out"), frames=20, seed=1)
        yield first


@pytest.fixture
def project(host, request):
    return Project(host, re.sub(r"\W", "_", request.node.name), steps=10)


@pytest.fixture(scope="module", params=VENDORS)
def trained(host, request):
    project = Project(host, request.param.replace(" ", "_"), steps=400, vendor=request.param)
    project.log = project.run(*ONE_TASK, *TWO_RANKS, "dp", "train", "input.json")
    return project


def test_training_in_a_task_of_srun_lowers_the_loss(trained):
    steps, held_out_loss = np.loadtxt(trained.folder / "lcurve.out", usecols=(0, 1)).T
    assert steps.tolist() == [0, 200, 400]  # Ranks that trained alone would each write them.
    assert held_out_loss[-1] < held_out_loss[0] / 2


def test_it_logs_once_and_shows_the_world(trained):
    assert trained.log.count(LAST_WORDS) == trained.log.count("start training at lr") == 1
    assert re.search(r"(?i)world size: +2\b", trained.log)


def test_the_frozen_model_predicts_forces(trained):
    # Rank 1 exits at once, while rank 0 loads a graph that holds our nodes.
    assert b"HorovodStep" in (trained.folder / "model.ckpt.meta").read_bytes()
    launcher = (*ONE_TASK, *TWO_RANKS) if trained.vendor == "MPICH" else ()
    trained.run(*launcher, "dp", "freeze", "-o", "frozen.pb")
    assert b"Horovod" not in (trained.folder / "frozen.pb").read_bytes()
    trained.run("dp", "test", "-m", "frozen.pb", "-s", f"{HOME}/held-out", "-d", "predicted")
    predicted = np.loadtxt(trained.folder / "predicted.f.out")[:, 3:]
    expected = np.load(trained.host.path("held-out/set.000/force.npy")).reshape(-1, 3)
    assert np.std(predicted - expected) < np.std(expected) / 2


def test_all_ranks_start_from_rank_zeros_checkpoint_and_stay_equal(trained):
    settings = describe_training(HOME, 420)
    settings["training"].update(save_ckpt="resumed.ckpt", disp_file="resumed.out")
    (trained.folder / "resumed.json").write_text(json.dumps(settings))
    # It only looks on, after DeePMD's own loop.
    observed = python("""
        import hashlib
        from deepmd.main import main
        from deepmd.tf.env import tf
        from deepmd.tf.train.trainer import DPTrainer
        def train_and_report(self, *arguments, train=DPTrainer.train):
            train(self, *arguments)
            weights = self.sess.run(tf.trainable_variables())
            digest = hashlib.sha256(b"".join(each.tobytes() for each in weights)).hexdigest()
            print("ended", self.sess.run(self.global_step), weights[0].dtype, digest)
        DPTrainer.train = train_and_report
        main()
    """)
    log = trained.run(*TWO_RANKS, *observed, "train", "resumed.json", "--restart", "model.ckpt")
    first, second = re.findall(r"<stdout>:ended (.*)", log)
    assert first == second
    assert first.startswith("420 float64")


@pytest.mark.parametrize(("vendor", "plugin"), [("Open MPI", "pmix"), ("MPICH", "pmi2")])
def test_each_worker_has_a_log_of_its_own(project, vendor, plugin):
    project.vendor = vendor
    train = ("dp", "train", "--mpi-log=workers", "--log-path=train.log", "input.json")
    project.run(*ONE_TASK, f"--mpi={plugin}", *TWO_RANKS, *train)
    assert sorted(path.name for path in project.folder.glob("*.log")) == [
        f"train_{rank}.log" for rank in range(2)
    ]
    for rank in range(2):
        assert project.read(f"train_{rank}.log").count(LAST_WORDS) == 1


def test_collect_shows_every_rank(project):
    # With --log-path, DeePMD's own handler raises a TypeError on Python 3.11.
    log = project.run(*TWO_RANKS, "dp", "train", "--mpi-log=collect", "input.json")
    assert sorted(re.findall(rf"rank:(\d).*{LAST_WORDS}", log)) == ["0", "1"]


@pytest.mark.parametrize(
    ("launcher", "ranks"),
    [
        ("env CUDA_VISIBLE_DEVICES=4,5,6,7 horovodrun -np 4", 4),
        ("mpirun.mpich -l -launcher=fork -hosts=localhost -np 2", 2),
        ("horovodrun -np 2", 2),
    ],
)
def test_the_launches_of_its_manual_and_its_own_test_work(project, launcher, ranks):
    project.vendor = "MPICH" if "mpich" in launcher else "Open MPI"
    log = project.run(*launcher.split(), "dp", "train", "-m", "workers", "input.json")
    assert sorted(map(int, re.findall(rf"rank:(\d).*{LAST_WORDS}", log))) == list(range(ranks))


def test_it_trains_in_mixed_precision(project):
    settings = describe_training(HOME, 10)
    settings["training"]["mixed_precision"] = {"output_prec": "float32", "compute_prec": "float16"}
    for part in ("descriptor", "fitting_net"):
        settings["model"][part]["precision"] = "float32"
    project.configure(settings)
    assert LAST_WORDS in project.run(*TWO_RANKS, "dp", "train", "input.json")
    assert np.isfinite(np.loadtxt(project.folder / "lcurve.out")).all()


def test_without_a_launcher_it_trains_alone(project):
    assert LAST_WORDS in project.run("dp", "train", "input.json")


def test_in_its_mode_of_tensorflow_init_leaves_the_devices_to_be_chosen(project):
    source = python("""
        from deepmd.tf.env import tf
        import horovod.tensorflow as hvd, keras
        hvd.init()
        (cpu,) = tf.config.list_physical_devices("CPU")
        # This raises once devices are initialized.
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        has_estimator = hasattr(tf, "estimator")
        print(hvd.local_rank(), tf.executing_eagerly(), keras.__version__[0], has_estimator)
    """)
    lines = re.findall(r"<stdout>:(.*)", project.run(*TWO_RANKS, *source))
    assert sorted(lines) == [f"{rank} False 3 False" for rank in range(2)]


def test_check_build_shows_what_its_install_guide_looks_for(project):
    report = project.run("horovodrun", "--check-build")
    assert "[X] TensorFlow" in report
    assert "[X] MPI" in report
