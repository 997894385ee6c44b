"""The optimizer and SyncBatchNorm across deaths and changes of size, against one process."""

import sys

import elastic_training
import pytest
import torch
from elastic_job import run_elastic
from sample_models import assert_close


@pytest.mark.parametrize(
    "wrapper", ["distributed", "stage 2", pytest.param("stage 1", marks=pytest.mark.slow)]
)
def test_training_is_that_of_one_process_with_the_same_batches(tmp_path, wrapper):
    program = sys.executable, elastic_training.__file__, tmp_path / "result", wrapper
    run_elastic(tmp_path, "localhost:2", program)
    sizes, weights = torch.load(tmp_path / "result")
    assert (tmp_path / "death").exists()
    # When the dead worker's successor arrives is a matter of timing.
    assert (sizes[:2], sizes[4:]) == ([2, 2], [3, 3, 1, 1, 1, 1])
    assert_close(weights, elastic_training.train_in_one_process(sizes).state_dict())


@pytest.mark.slow
def test_a_shard_without_a_copy_is_reported_as_lost(tmp_path):
    program = sys.executable, elastic_training.__file__, tmp_path / "result", "no copies"
    with pytest.raises(AssertionError, match=r"the former ranks \[0\] of 2 are gone"):
        run_elastic(tmp_path, "localhost:2", program)
