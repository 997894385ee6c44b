"""The MNIST example, run as a user would."""

import gzip
import re
import runpy
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from launcher_harness import HOROVODRUN

EXAMPLE = Path(__file__).parents[2] / "examples" / "pytorch_mnist.py"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.
HANG_GUARD = 300
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def train(ranks, *arguments, env=None):
    """Returns the number of held-out images, and the percentage that the model got right."""
    launcher = [HOROVODRUN, "-np", str(ranks)] if ranks else []
    output = subprocess.check_output(
        [*launcher, sys.executable, EXAMPLE, *arguments],
        env=env,
        stdin=subprocess.DEVNULL,
        text=True,
        timeout=HANG_GUARD,
    )
    match = re.search(r"Accuracy on (\d+) held-out images: ([\d.]+)%$", output.splitlines()[-1])
    assert match, output
    return int(match[1]), float(match[2])


def idx(shape, data):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + bytes(data)


def write_stripes(folder):
    """Plain IDX files in which the label tells which row of the image is lit."""
    for part, count in (("train", 200), ("t10k", 31)):
        labels = [index % 10 for index in range(count)]
        pixels = [255 * (at // 28 == 4 + 2 * label) for label in labels for at in range(28 * 28)]
        (folder / f"{part}-images-idx3-ubyte").write_bytes(idx((count, 28, 28), pixels))
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(idx((count,), labels))


@pytest.fixture
def error_of(monkeypatch):
    """Runs the example in this process, which has imported PyTorch once for all the cases."""

    def run_to_exit(*arguments):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        return ending.value.code

    return run_to_exit


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_the_defaults_reach_93_percent(ranks):
    images, accuracy = train(ranks)
    assert images == 1000
    assert accuracy >= 93


@pytest.mark.slow
def test_it_learns_fashion_mnist_from_gzipped_files():
    images, accuracy = train(2, "--data-dir", FASHION_MNIST, "--epochs", "1", "--batch-size", "128")
    assert images == 10_000
    assert accuracy >= 75


def test_it_reads_plain_files_and_counts_each_held_out_image_once(tmp_path, environment):
    write_stripes(tmp_path)
    assert train(2, "--data-dir", tmp_path, "--epochs", "10", env=environment) == (31, 100)


def test_it_runs_without_a_launcher(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # OpenMP's spinning crawls on a busy machine.
    write_stripes(tmp_path)
    assert train(None, "--data-dir", tmp_path, "--epochs", "10") == (31, 100)


BAD_FILES = {
    "missing": (LABELS, None, f"has neither {LABELS} nor {LABELS}.gz"),
    "empty": (IMAGES, b"", "is not an IDX file"),
    "a web page": (IMAGES, b"<html>403 Forbidden</html>", "is not an IDX file"),
    "labels for images": (IMAGES, idx((200,), [0] * 200), "is not an IDX file"),
    "cut short": (LABELS, idx((200,), [0] * 150), "150 bytes of data, but its header promises 200"),
    "gzip cut short": (LABELS, gzip.compress(idx((200,), range(200)))[:-20], "cannot be read"),
    "no entries": (LABELS, idx((0,), []), "has no entries"),
    "other size": (IMAGES, idx((200, 2, 3), [0] * 1200), "2x3 pixels, not 28x28"),
    "too few labels": (LABELS, idx((199,), [0] * 199), "199 labels"),
    "unknown label": (LABELS, idx((200,), [26] * 200), "the label 26"),
}


@pytest.mark.parametrize("kind", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault(error_of, tmp_path, kind):
    name, content, fault = BAD_FILES[kind]
    write_stripes(tmp_path)
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    error = error_of("--data-dir", tmp_path)
    assert name in error
    assert fault in error


def test_a_missing_folder_is_named(error_of, tmp_path):
    assert error_of("--data-dir", tmp_path / "no") == f"error: {tmp_path}/no is not a directory"


def test_a_missing_mlxtend_is_explained(error_of, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlxtend.data", None)
    assert "pip install mlxtend" in error_of()


@pytest.mark.parametrize("option", ["--epochs", "--batch-size", "--lr"])
def test_an_option_of_zero_is_refused(error_of, capsys, option):
    assert error_of(option, 0) == 2
    assert f"{option} must be a number above 0" in capsys.readouterr().err
