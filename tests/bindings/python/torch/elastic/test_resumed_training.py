"""With --resume-dir, a job that is ended again and again gives the weights of one process."""

import shutil
import sys
from pathlib import Path

import pytest
import resumed_training
from elastic_job import told
from launcher_harness import HANG_GUARD, run
from marks import since
from own_job import clean_environment

ELASTIC = "--min-np=1", "--host-discovery-script=echo localhost:3"


def job(folder, ranks, *words):
    return run(
        *(f"-np={ranks}", f"--resume-dir={folder}", *words),
        *(sys.executable, resumed_training.__file__),
        env=clean_environment(OMP_NUM_THREADS="1"),
        timeout=4 * HANG_GUARD,
    )


def assert_finishes(result, first_step):
    assert result.returncode == 0, result.stderr.decode()
    assert told(result) == [first_step, pytest.approx(resumed_training.in_one_process(), abs=1e-9)]


@pytest.mark.parametrize("kind", ["REPLICATED=1", "SHARDED=1"])
def test_a_job_resumes_at_any_size_and_uses_each_sample_once(tmp_path, kind):
    first = job(tmp_path, 2, kind, "STOP=2", "LOADERS=1")
    assert told(first) == [0]
    assert b"ended the job on signal 15" in first.stderr.splitlines()[-1], first.stderr.decode()
    assert told(job(tmp_path, 3, *ELASTIC, kind, "STOP=7")) == [2]
    assert_finishes(job(tmp_path, 1, kind), 7)


# Every later release must open these. Three ranks wrote them, with PyTorch 2.16.
@since(2, 16)
@pytest.mark.parametrize("kind", ["REPLICATED", "SHARDED"])
def test_version_1_of_the_format_opens(tmp_path, kind):
    stored = Path(__file__).with_name("stored_commits") / kind.lower()
    shutil.copytree(stored, tmp_path / "run-0")
    assert_finishes(job(tmp_path, 1, f"{kind}=1"), 7)


@since(2, 16)
@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ("WIDTH=8", "parameter 0 has the shape [8, 5] in place of [7, 5]"),
        ("SHARDED=1", "it has AdamW, and this script has a sharded AdamW"),
        ("SEED=1", "this script has an ElasticSampler of 48 samples, shuffled with the seed 1"),
    ],
)
def test_the_state_of_another_model_is_refused(tmp_path, change, finding):
    shutil.copytree(Path(__file__).with_name("stored_commits") / "replicated", tmp_path / "run-0")
    before = sorted(tmp_path.glob("run-0/*/*"))
    result = job(tmp_path, 1, change)
    assert (result.returncode, told(result), sorted(tmp_path.glob("run-0/*/*"))) == (1, [], before)
    assert "it is the state of another model" in result.stderr.decode()
    assert finding in result.stderr.decode()
