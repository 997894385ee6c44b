"""OpenNMT-tf, which reduces each gradient itself."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from own_job import clean_environment
from recipes import recipe

HANG_GUARD = 600
COMMAND = shlex.split(recipe("OpenNMT-tf", "sh"))
PROGRAM = COMMAND.index("onmt-main")
WORDS = [f"w{number}" for number in range(64)]
# Without dropout and shuffling, one process can repeat the job.
REPEATABLE = """
params: {dropout: 0, optimizer: SGD, optimizer_params: null, learning_rate: 0.1, decay_type: null}
train: {sample_buffer_size: 0, length_bucket_width: null, average_last_checkpoints: 0}
"""
# This is onmt-main, but it prints the first word of each sentence, and saves its last weights.
OBSERVED = """
import os, numpy as np, tensorflow as tf
from opennmt.bin.main import main
from opennmt.training import Trainer

def accumulate(self, batch, original=Trainer._accumulate_gradients):
    tf.print("batch", batch[0]["tokens"][:, 0], summarize=-1, output_stream="file://" + name)
    original(self, batch)

def train(self, *arguments, original=Trainer.__call__, **options):
    summary = original(self, *arguments, **options)
    np.save(name, np.concatenate([each.numpy().ravel() for each in self._model.trainable_weights]))
    return summary

name = os.environ.get("HOROVOD_RANK", "alone")
Trainer._accumulate_gradients, Trainer.__call__ = accumulate, train
main()
"""


def train(folder, command):
    """Runs a command on sentences of several lengths, each of which starts with its own word."""
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    sentences = [[word, *rng.choice(WORDS, rng.integers(2, 7))] for word in WORDS]
    for side, order in (("source", 1), ("target", -1)):
        lines = [" ".join(each[::order]) + "\n" for each in sentences]
        (folder / f"{side}.txt").write_text("".join(lines))
        (folder / f"{side}.vocab").write_text("\n".join(["<blank>", "<s>", "</s>", *WORDS, ""]))
    (folder / "data.yml").write_text(recipe("OpenNMT-tf", "yaml"))
    (folder / "repeatable.yml").write_text(REPEATABLE)
    environment = clean_environment(CUDA_VISIBLE_DEVICES="")
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    options = {"cwd": folder, "env": environment, "timeout": HANG_GUARD}
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stderr
    return result.stderr


def train_observed(folder, launcher, is_distributed):
    arguments = [each for each in COMMAND[PROGRAM + 1 :] if is_distributed or each != "--horovod"]
    arguments.insert(arguments.index("data.yml") + 1, "repeatable.yml")
    train(folder, [*launcher, sys.executable, "-c", OBSERVED, *arguments])


def sentences_of(path):
    return re.findall(r"w\d+", path.read_text())


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    train_observed(folder, [], is_distributed=False)
    assert sentences_of(folder / "alone") == WORDS
    return np.load(folder / "alone.npy")


def test_the_recipe_trains_and_only_rank_zero_saves(tmp_path):
    log = train(tmp_path, COMMAND)
    assert re.findall(r"\[(\d)\].*Saved checkpoint run/ckpt-4", log) == ["0"]


def test_two_ranks_equal_one_process(tmp_path, one_process):
    train_observed(tmp_path, COMMAND[:PROGRAM], is_distributed=True)
    for rank in range(2):
        assert sentences_of(tmp_path / str(rank)) == WORDS[rank::2]
        np.testing.assert_allclose(np.load(tmp_path / f"{rank}.npy"), one_process, atol=1e-5)


def test_without_the_option_each_rank_trains_alone_on_all_the_data(tmp_path):
    # Each rank gets a folder for its model, or they would replace each other's files.
    own_folder = 'exec "$1" "$2" "$3" --model_dir "run-$HOROVOD_RANK" "${@:4}"'
    train_observed(tmp_path, [*COMMAND[:PROGRAM], "bash", "-c", own_folder, "-"], False)
    assert [sentences_of(tmp_path / rank) for rank in "01"] == [WORDS, WORDS]
