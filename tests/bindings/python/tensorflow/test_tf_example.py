"""The TensorFlow example, run as a user would."""

import re
import subprocess
import sys

import pytest
from launcher_harness import CHECKOUT, HOROVODRUN

EXAMPLE = CHECKOUT / "examples" / "tensorflow2_mnist.py"


@pytest.mark.parametrize("options", [(), pytest.param(("--xla",), marks=pytest.mark.slow)])
def test_two_ranks_learn_the_digits(options):
    command = HOROVODRUN, "-np", "2", sys.executable, EXAMPLE, "--epochs", "2", *options
    output = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=300)
    (accuracy,) = re.findall(r"Accuracy on 1000 held-out images: ([\d.]+)%", output)
    assert float(accuracy) > 92
