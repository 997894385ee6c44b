"""broadcast_parameters and broadcast_optimizer_state."""

import pytest
import torch
from sample_models import assert_same_weights, combined_loss, make_model, own_loss, train
from sample_tensors import assert_same, sample
from torch import nn, optim

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")


@pytest.mark.parametrize("method", ["state_dict", "named_parameters", "parameters"])
def test_every_rank_gets_the_roots_weights(method):
    model = make_model(seed=hvd.rank())
    hvd.broadcast_parameters(getattr(model, method)(), root_rank=1)
    assert_same(model.state_dict(), make_model(seed=1).state_dict())


def test_buffers_of_any_type_and_tied_weights_are_copied():
    def make(rank):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
        model[2].weight = model[0].weight
        model.register_buffer("mask", sample(rank, (9,), torch.bool))
        model.register_buffer("scale", sample(rank, (9,), torch.bfloat16))
        for _ in range(rank + 1):
            model(torch.randn(4, 3))
        return model

    model = make(hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), root_rank=1)
    assert_same(model.state_dict(), make(1).state_dict())


def test_a_dict_matches_by_key_and_may_hold_other_values():
    def make(rank):
        return {"a": sample(rank, (2,)), "b": sample(rank, (3,)), "epoch": rank}

    entries = dict(sorted(make(hvd.rank()).items(), reverse=hvd.rank() == 1))
    hvd.broadcast_parameters(entries, root_rank=0)
    assert_same(entries, make(0))


def test_a_tensor_that_only_some_ranks_have_is_an_error_and_no_hang():
    entries = {"extra": torch.ones(1)} if hvd.rank() == 1 else {}
    with pytest.raises(hvd.HorovodInternalError, match=r"only rank 1 has \['extra']"):
        hvd.broadcast_parameters(entries, root_rank=0)


def test_a_tensor_that_cannot_be_overwritten_leaves_no_other_unfinished():
    entries = {"expanded": torch.ones(3).expand(2, 3), "strided": sample(hvd.rank(), (2, 3)).t()}
    with pytest.raises(RuntimeError, match="single memory location"):
        hvd.broadcast_parameters(entries, root_rank=1)
    assert_same(entries["strided"], sample(1, (2, 3)).t())


def test_a_module_is_no_list_of_parameters():
    with pytest.raises(ValueError, match="invalid params of type Sequential"):
        hvd.broadcast_parameters(make_model(), root_rank=0)


@pytest.mark.parametrize("kind", ["SGD", "Adam", "Adagrad", "RMSprop", "ASGD"])
def test_training_resumes_from_state_that_only_the_root_has(kind):
    def make(lr, steps):
        model = make_model()
        options = {"momentum": 0.9} if kind == "SGD" else {}
        optimizer = getattr(optim, kind)(model.parameters(), lr=lr, weight_decay=0.1, **options)
        train(model, optimizer, combined_loss, range(steps))
        return model, optimizer

    model, optimizer = make(0.01, steps=2) if hvd.rank() == 1 else make(0.5, steps=0)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    hvd.broadcast_parameters(model.state_dict(), root_rank=1)
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    train(model, optimizer, own_loss, range(2, 5))
    assert_same_weights(model, make(0.01, steps=5)[0])


def test_options_are_copied_without_state_and_no_step_is_taken():
    model = make_model()
    optimizer = optim.AdamW(model.parameters(), lr=1 + hvd.rank(), betas=(0.1 * hvd.rank(), 0.9))
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    assert optimizer.param_groups[0]["lr"] == 2
    assert optimizer.param_groups[0]["betas"] == (0.1, 0.9)
    assert not optimizer.state
    assert_same(model.state_dict(), make_model().state_dict())
    for parameter in model.parameters():
        assert_same(parameter.grad, torch.zeros_like(parameter))


def test_optimizers_with_different_parameters_are_an_error():
    optimizer = optim.SGD(list(make_model().parameters())[hvd.rank() :], lr=0.1)
    with pytest.raises(hvd.HorovodInternalError, match=r"\[4] on rank 0, but \[3] on rank 1"):
        hvd.broadcast_optimizer_state(optimizer, root_rank=0)


def test_the_state_of_lbfgs_is_refused():
    with pytest.raises(ValueError, match="LBFGS"):
        hvd.broadcast_optimizer_state(optim.LBFGS(make_model().parameters()), root_rank=0)


def test_lists_may_repeat_names():
    pairs = [("weight", sample(hvd.rank(), (2,))), ("weight", sample(hvd.rank(), (3,)))]
    assert hvd.broadcast_parameters(pairs, 1) is None
    assert_same([tensor for _, tensor in pairs], [sample(1, (2,)), sample(1, (3,))])


def test_state_is_overwritten_in_place_and_other_values_keep_their_types():
    weight = nn.Parameter(torch.zeros(2))
    optimizer = optim.SGD([{"params": [weight], "tag": ("rank", hvd.rank())}], lr=0.1)
    buffer = torch.full((2,), float(hvd.rank()))
    optimizer.state[weight].update(
        buffer=buffer, count=hvd.rank(), history=[torch.ones(hvd.rank())]
    )
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    state = optimizer.state[weight]
    assert state["buffer"] is buffer or torch.__version__ < "2.1"  # Loading copied it until then.
    assert_same(state, {"buffer": torch.ones(2), "count": 1, "history": [torch.ones(1)]})
    assert type(state["count"]) is int
    assert optimizer.param_groups[0]["tag"] == ("rank", 1)


@pytest.mark.parametrize("kind", ["SGD", "SparseAdam"])
def test_a_sparse_embedding_gets_a_sparse_gradient_of_zeros(kind):
    table = nn.Embedding(4, 2, sparse=True)
    optimizer = getattr(optim, kind)(list(table.parameters()), lr=0.1)
    hvd.broadcast_optimizer_state(optimizer, 0, model=table if kind == "SGD" else None)
    table(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse
    assert table.weight.grad.to_dense().tolist() == [[0, 0], [1, 1], [0, 0], [0, 0]]
