"""scripts/gpu-check, as far as it can be rehearsed without a GPU."""

import os
import sys
from pathlib import Path

import pytest
from launcher_harness import run
from marks import since
from own_job import clean_environment, run_command

ROOT = Path(__file__).resolve().parents[2]
TEST_PATH = f"{ROOT / 'tests'}:{ROOT / 'tests' / 'bindings'}"
CONFORMANCE = """\
import simulated_gpu
import horovod.torch as hvd
from gpu_check.conformance import Conformance

simulated_gpu.install()
hvd.init()
to_device = lambda tensor: simulated_gpu.to_device(tensor, hvd.rank())
Conformance(to_device, simulated_gpu.GpuTensor.cpu, (0, 1, 1000)).run()
print("conforms with", hvd.__file__)
"""


@since(2, 1)
@pytest.mark.parametrize("hosts", ["localhost:3", "localhost:1,127.0.0.1:1"])
def test_its_conformance_suite_passes_on_the_double(hosts):
    size = sum(int(host[-1]) for host in hosts.split(","))
    command = "-np", str(size), "-H", hosts, sys.executable, "-c", CONFORMANCE
    result = run(*command, env=clean_environment(PYTHONPATH=TEST_PATH), text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("conforms") == size
    assert "staged" not in result.stderr


def test_it_fails_without_a_gpu():
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    result = run_command([ROOT / "scripts" / "gpu-check"], PATH=path, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert "no PyTorch that sees a GPU, so nothing was checked" in result.stderr


@since(2, 1)
@pytest.mark.slow
def test_the_bundle_runs_a_job_by_itself(tmp_path):
    made = run_command([ROOT / "scripts" / "gpu-bundle"])
    assert made.returncode == 0, made.stderr
    bundle = tmp_path / "bundle"
    run_command(["cp", "-r", ROOT / "build" / "gpu-bundle", bundle])
    # Without `site`, the editable install cannot stand in for the bundle.
    packages = next(each for each in sys.path if each.endswith("site-packages"))
    launcher = bundle / "python" / "bin" / "horovodrun"
    command = launcher, "-np", "2", sys.executable, "-S", "-c", CONFORMANCE
    result = run_command(command, PYTHONPATH=f"{bundle / 'python'}:{TEST_PATH}:{packages}")
    assert result.stdout.count(f"conforms with {bundle}") == 2, result.stderr
