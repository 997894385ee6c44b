"""PyTorch's own tests of torch.distributed on CPUs, with our backend in place of Gloo."""

import re
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
from marks import since
from own_job import clean_environment


@since(2, 6)
@pytest.mark.slow
def test_the_backend_passes_pytorchs_own_tests(tmp_path):
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("pytorch_suite.py")],
        cwd=tmp_path,
        env=clean_environment(
            BACKEND="gloo",
            WORLD_SIZE="8",  # The tests of subgroups ask for so many.
            OMP_NUM_THREADS="1",
            HOROVOD_TORCH_BACKEND="hvd",
            HOROVOD_SECRET=secrets.token_hex(32),
        ),
        capture_output=True,
        text=True,
        timeout=1800,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    total, skipped = re.findall(r"Ran (\d+) tests.*\n\nOK \(skipped=(\d+)", result.stderr)[0]
    print(f"{int(total) - int(skipped)} passed, and {skipped} were skipped")
    assert int(total) - int(skipped) >= 90
