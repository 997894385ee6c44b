"""Sparse gradients under DistributedOptimizer."""

import pytest
import torch
from sample_models import assert_close, assert_same_weights
from torch import nn, optim

import horovod.torch as hvd
from horovod import _native

pytestmark = pytest.mark.usefixtures("on_every_rank")


def make_table():
    torch.manual_seed(0)
    return nn.Embedding(1000, 8, sparse=True).double()


def wrap(table, kind="SGD", **options):
    optimizer = getattr(optim, kind)(list(table.parameters()), lr=0.1)
    return hvd.DistributedOptimizer(optimizer, table.named_parameters(), **options)


def loss_of(table, rank):
    return table(torch.tensor([1] * 1000 if rank == 0 else [1, 1 + rank])).square().sum()


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("users", ["all", "one"])
@pytest.mark.parametrize(
    "options",
    [{}, {"sparse_as_dense": True}, {"groups": 1, "sparse_as_dense": True}, {"op": hvd.Sum}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["SGD", "SparseAdam"])
def test_the_gradient_stays_sparse_and_is_that_of_one_process(kind, options, users, set_to_none):
    table, reference = make_table(), make_table()
    optimizer = wrap(table, kind, **options)
    expected = getattr(optim, kind)(list(reference.parameters()), lr=0.1)
    for step in range(3):
        ranks = range(hvd.size()) if users == "all" else [step % hvd.size()]
        optimizer.zero_grad(set_to_none)
        if hvd.rank() in ranks:
            loss_of(table, hvd.rank()).backward()
        optimizer.step()

        expected.zero_grad(set_to_none=True)
        divisor = 1 if "op" in options else hvd.size()
        (sum(loss_of(reference, rank) for rank in ranks) / divisor).backward()
        expected.step()
        assert table.weight.grad.is_sparse
        assert_close(table.weight.grad.to_dense(), reference.weight.grad.to_dense())
    assert_same_weights(table, reference)


def test_each_row_travels_once_and_uncompressed():
    table = make_table()
    optimizer = wrap(table, "SparseAdam", compression=hvd.Compression.fp16)
    sent, allgather = [], _native.allgather

    def record(buffers, *arguments):
        sent.extend((tuple(shape), dtype) for *_, shape, dtype in buffers if shape[0])
        return allgather(buffers, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_native, "allgather", record)
        loss_of(table, hvd.rank()).backward()
        optimizer.step()
    rows = 1 if hvd.rank() == 0 else 2
    assert sent == [((rows, 1), _native.DTYPES["int64"]), ((rows, 8), _native.DTYPES["float64"])]
    assert table.weight.grad._nnz() == hvd.size()


def test_sparse_adam_may_step_when_no_rank_used_its_table():
    table = make_table()
    optimizer = wrap(table, "SparseAdam")
    optimizer.synchronize()
    assert table.weight.grad is None
    with optimizer.skip_synchronize():
        optimizer.step()
    assert_same_weights(table, make_table())


def test_a_gradient_that_is_dense_on_any_rank_is_dense_on_all():
    table = make_table()
    optimizer = wrap(table, op=hvd.Sum)
    (table.weight[3] if hvd.rank() == 1 else table(torch.tensor(3))).sum().backward()
    optimizer.synchronize()
    expected = torch.zeros_like(table.weight)
    expected[3] = hvd.size()
    assert_close(table.weight.grad, expected)


def test_an_op_that_needs_the_zeros_is_refused_on_every_rank_unless_they_are_sent():
    table = make_table()
    with pytest.raises(NotImplementedError, match="sparse_as_dense=True"):
        wrap(table, "SparseAdam", op=hvd.Max)
    optimizer = wrap(table, op=hvd.Max)
    if hvd.rank() == 0:
        table(torch.tensor([2])).sum().backward()
    with pytest.raises(NotImplementedError, match="'weight' is sparse"):
        optimizer.step()
    assert_same_weights(table, make_table())

    wrap(table, op=hvd.Max, sparse_as_dense=True).synchronize()
    assert table.weight.grad.to_dense().sum(1).nonzero().tolist() == [[2]]


def test_once_a_rank_has_joined_sparse_gradients_must_travel_dense():
    table = make_table()
    if hvd.rank() == 0:
        optimizer = wrap(table)
        table(torch.tensor([2])).sum().backward()
        with pytest.raises(hvd.HorovodInternalError, match="not supported with Join"):
            optimizer.step()
        wrap(table, sparse_as_dense=True).synchronize()
        assert table.weight.grad.to_dense().sum().item() == pytest.approx(8 / hvd.size())
    hvd.join()
