"""The optimizer and SyncBatchNorm without a job, and in a job of one."""

import pickle

import pytest
import torch
from sample_models import (
    assert_close,
    assert_same_weights,
    distributed,
    own_loss,
    plain,
    train,
    trained_in_one_process,
)

import horovod.torch as hvd


@pytest.fixture
def _job_of_one():
    hvd.init()
    yield
    hvd.shutdown()


def test_wrapping_needs_init():
    with pytest.raises(ValueError, match="has not been initialized"):
        hvd.DistributedOptimizer(plain()[1])


@pytest.mark.usefixtures("_job_of_one")
@pytest.mark.parametrize("op", [hvd.Average, hvd.Adasum])
def test_one_rank_steps_like_plain_pytorch(op):
    model, optimizer = distributed(op=op, compression=hvd.Compression.fp16)
    own_loss(model, 7).backward()
    own_loss(model, 8).backward()  # Nothing is reduced, so passes are not counted.
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())


@pytest.mark.usefixtures("_job_of_one")
def test_an_elastic_job_of_one_reduces(monkeypatch):
    monkeypatch.setenv("HOROVOD_ELASTIC", "1")
    model, optimizer = distributed(compression=hvd.Compression.fp16)
    train(model, optimizer, own_loss, [0])
    assert torch.equal(model[0].weight.grad, model[0].weight.grad.half().double())


@pytest.mark.usefixtures("_job_of_one")
def test_a_pickle_can_be_read_without_a_job_but_steps_only_in_one():
    pickled = pickle.dumps(distributed())
    hvd.shutdown()
    model, optimizer = pickle.loads(pickled)
    assert optimizer.state_dict()["param_groups"][0]["momentum"] == 0.9
    with pytest.raises(ValueError, match="has not been initialized"):
        optimizer.step()
    hvd.init()
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())


@pytest.mark.usefixtures("_job_of_one")
def test_batch_norm_on_one_rank_is_the_ordinary_one():
    batch = torch.randn(5, 3)
    assert_close(hvd.SyncBatchNorm(3)(batch), torch.nn.BatchNorm1d(3)(batch))
