"""The elastic MNIST example, run as a user would."""

import os
import re
import signal
import sys
from pathlib import Path

from launcher_harness import read_until, started

EXAMPLE = Path(__file__).parents[2] / "examples" / "pytorch_mnist_elastic.py"
HANG_GUARD = 300


def test_it_reaches_93_percent_although_rank_0_is_killed():
    options = "-np", "2", "--min-np", "1", "--host-discovery-script", "echo localhost:2"
    with_pid = "bash", "-c", 'echo "pid $$"; exec "$@"', "-"
    with started(*options, *with_pid, sys.executable, EXAMPLE, "--epochs", "4") as launcher:
        pid = int(read_until(launcher.stdout.fileno(), rb"\[0]<stdout>:pid (\d+)\n")[1])
        read_until(launcher.stdout.fileno(), rb"Epoch 2/4\n")
        os.kill(pid, signal.SIGKILL)
        output, errors = (each.decode() for each in launcher.communicate(timeout=HANG_GUARD))
    assert launcher.returncode == 0, errors
    assert re.search(r"Training with \d rank\(s\), after [123] epoch", output), output
    assert float(re.search(r"Accuracy on 1000 held-out images: ([\d.]+)%", output)[1]) >= 93
