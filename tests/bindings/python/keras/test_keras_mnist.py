"""The MNIST example, run as a user would."""

import contextlib
import io
import re
import runpy
import subprocess
import sys
import zipfile
from unittest import mock

import pytest
from keras_stack import BACKENDS, environment_for, hvd
from keras_training import own_path
from launcher_harness import CHECKOUT, HOROVODRUN

EXAMPLE = CHECKOUT / "examples" / "keras_mnist.py"
HANG_GUARD = 300


def accuracy_in(output):
    match = re.search(r"Accuracy on 1000 held-out images: ([\d.]+)%$", output.splitlines()[-1])
    assert match, output
    return float(match[1])


@pytest.mark.usefixtures("on_one_keras")
def test_one_epoch_reaches_80_percent_and_saves_the_model(tmp_path):
    arguments = [str(EXAMPLE), "--epochs", "1", "--save", own_path(tmp_path, "model.keras")]
    output = io.StringIO()
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(output):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    if hvd.rank() == 0:
        assert accuracy_in(output.getvalue()) >= 80
    assert zipfile.is_zipfile(arguments[-1]) == (hvd.rank() == 0)


@pytest.mark.slow
@pytest.mark.parametrize("framework", BACKENDS)
def test_the_defaults_reach_93_percent(framework):
    output = subprocess.check_output(
        [HOROVODRUN, "-np", "2", sys.executable, EXAMPLE],
        env=environment_for(framework),
        stdin=subprocess.DEVNULL,
        text=True,
        timeout=HANG_GUARD,
    )
    assert accuracy_in(output) >= 93
