"""The optimizer and SyncBatchNorm across deaths and changes of size, against one process."""

import sys

import elastic_training
import torch
from elastic_job import run_elastic
from sample_models import assert_close


def test_training_is_that_of_one_process_with_the_same_batches(tmp_path):
    program = sys.executable, elastic_training.__file__, tmp_path / "result"
    run_elastic(tmp_path, "localhost:2", program)
    sizes, weights = torch.load(tmp_path / "result")
    assert (tmp_path / "death").exists()
    # When the dead worker's successor arrives is a matter of timing.
    assert (sizes[:2], sizes[4:]) == ([2, 2], [3, 3, 1, 1, 1, 1])
    assert_close(weights, elastic_training.train_in_one_process(sizes).state_dict())
