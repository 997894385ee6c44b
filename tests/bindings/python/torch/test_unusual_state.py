"""Whatever a state dict holds reaches all ranks, or all raise."""

import copy
import threading
import warnings

import pytest
import torch
from marks import since
from sample_models import assert_same_weights, combined_loss, own_loss, plain, train
from torch import nn, optim
from unusual_state import (
    MODULES,
    OPTIMIZERS,
    Counting,
    Delegating,
    contents_of,
    make_module,
    with_buffer,
)

import horovod.torch as hvd
from horovod.torch.elastic import TorchState

pytestmark = pytest.mark.usefixtures("on_two_ranks")


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("way", ["broadcast", "sync and restore"])
def test_an_optimizer_goes_on_from_the_roots_state_with_the_same_groups(kind, way):
    (model, optimizer), (reference, lone) = plain(OPTIMIZERS[kind]), plain(OPTIMIZERS[kind])
    group = optimizer.param_groups[0]
    train(reference, lone, combined_loss, range(2))
    train(model, optimizer, combined_loss, range(2) if hvd.rank() == 0 else ())
    if way == "broadcast":
        hvd.broadcast_parameters(model.state_dict(), 0)
        hvd.broadcast_optimizer_state(optimizer, 0)
    else:
        state = TorchState(model, optimizer)
        state.sync()
        train(model, optimizer, own_loss, [9])
        state.restore()
    group["lr"] = lone.param_groups[0]["lr"] = 0.03
    train(model, optimizer, combined_loss, range(2, 5))
    train(reference, lone, combined_loss, range(2, 5))
    assert_same_weights(model, reference)


def test_new_state_has_the_roots_type_and_its_parameters_strides():
    weight = nn.Parameter(torch.zeros(3, 2, dtype=torch.bfloat16).t())
    optimizer, values = optim.SGD([weight], 0.1), torch.linspace(1, 1.001, 6).view(2, 3)
    if hvd.rank() == 0:
        optimizer.state[weight]["precise"] = values.clone()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        hvd.broadcast_optimizer_state(optimizer, 0)
    assert torch.equal(optimizer.state[weight]["precise"], values)
    assert optimizer.state[weight]["precise"].stride() == weight.stride()


@pytest.mark.parametrize("failing", ["state_dict", "load_state_dict", "pickle"])
def test_a_failure_on_one_rank_raises_on_all(failing):
    _, optimizer = plain()
    is_culprit = hvd.rank() == (0 if failing == "pickle" else 1)
    if is_culprit and failing == "pickle":
        optimizer.param_groups[0]["lock"] = threading.Lock()
    elif is_culprit:
        setattr(optimizer, failing, None)
    with pytest.raises(TypeError if is_culprit else hvd.HorovodInternalError):
        hvd.broadcast_optimizer_state(optimizer, 0)
    assert hvd.allgather_object(hvd.rank()) == [0, 1]


@pytest.mark.parametrize("kind", MODULES)
def test_a_torch_state_restores_and_syncs_all_of_a_module(kind):
    model = make_module(kind, hvd.rank())
    state = TorchState(model)
    state.sync()
    assert contents_of(model.state_dict()) == contents_of(make_module(kind, 0).state_dict())
    vars(model[0]).update(vars(make_module(kind, 2)[0]))
    state.restore()
    assert contents_of(model.state_dict()) == contents_of(make_module(kind, 0).state_dict())


@since(2, 1)
@pytest.mark.parametrize("kind", MODULES)
def test_broadcast_parameters_raises_only_for_an_entry_that_it_would_lose(kind):
    model = make_module(kind, hvd.rank())
    with pytest.raises(hvd.HorovodInternalError, match=r"0\.(_extra_state|scale|table)"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    model = make_module(kind, 0)
    nn.init.constant_(model[0].weight, hvd.rank())
    hvd.broadcast_parameters(model.state_dict(), 1)
    assert model[0].weight.eq(1).all()


def test_a_buffer_that_the_state_dict_holds_itself_is_no_copy():
    model = with_buffer(torch.full((2,), hvd.rank()))
    hvd.broadcast_parameters(model.state_dict(keep_vars=True), 1)
    assert model.table.tolist() == [1, 1]


@since(2, 1)
def test_a_copied_state_dict_is_overwritten_with_a_warning():
    entries = copy.deepcopy(make_module("extra state", hvd.rank()).state_dict())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hvd.broadcast_parameters(entries, 0)
    assert ["load_state_dict" in str(each.message) for each in caught] == [True] * hvd.rank()
    assert contents_of(entries) == contents_of(make_module("extra state", 0).state_dict())


@since(2, 1)
def test_a_state_dict_of_copies_that_the_script_drops_is_an_error():
    entries = [copy.deepcopy(make_module("a copy", hvd.rank()).state_dict())]
    with pytest.raises(hvd.HorovodInternalError, match="cannot overwrite"):
        hvd.broadcast_parameters(entries.pop(), 0)


def test_a_lazy_module_takes_the_roots_weights():
    model = nn.LazyLinear(2, bias=False)
    if hvd.rank() == 0:
        model(torch.ones(3))
        nn.init.ones_(model.weight)
    TorchState(model).sync()
    assert model.weight.tolist() == [[1, 1, 1]] * 2


@pytest.mark.parametrize("way", ["checkpoint", "dict on the root", "restore"])
def test_a_sharded_optimizer_keeps_what_belongs_to_no_parameter(tmp_path, way):
    (model, optimizer), (reference, lone) = plain(Counting), plain(Counting)
    optimizer = hvd.ShardedOptimizer(optimizer)
    train(model, optimizer, own_loss, range(2))
    train(reference, lone, combined_loss, range(2))
    if way == "restore":
        state = TorchState(model, optimizer)
        train(model, optimizer, own_loss, [9])
        state.restore()
    else:
        optimizer.save_checkpoint(tmp_path)
        model = copy.deepcopy(reference)
        optimizer = hvd.ShardedOptimizer(Counting(model.parameters()))
        if way == "checkpoint":
            optimizer.load_checkpoint(tmp_path)
        elif hvd.rank() == 0:
            optimizer.load_state_dict(hvd.read_sharded_checkpoint(tmp_path))
        hvd.broadcast_optimizer_state(optimizer, 0)
    train(model, optimizer, own_loss, range(2, 5))
    train(reference, lone, combined_loss, range(2, 5))
    assert_same_weights(model, reference)


def test_an_optimizer_that_holds_another_or_whole_tensors_cannot_be_sharded():
    class Hoarding(Counting):
        def state_dict(self):
            return {**super().state_dict(), "history": [torch.ones(9)]}

    with pytest.raises(ValueError, match="whole tensors outside the state"):
        hvd.ShardedOptimizer(plain(Hoarding)[1])
    with pytest.raises(ValueError, match="Delegating cannot be sharded"):
        hvd.ShardedOptimizer(plain(Delegating)[1], check_elementwise=False)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("way", ["load", "load the original", "checkpoint", "broadcast", "recover"])
def test_a_scheduler_of_the_original_drives_a_sharded_optimizer(tmp_path, stage, way):
    (model, original), (reference, lone) = plain(), plain()
    scheduler, its_scheduler = (
        optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (original, lone)
    )
    optimizer = hvd.ShardedOptimizer(original, stage=stage)
    for step in range(4):
        if way.startswith("load"):
            (optimizer if way == "load" else original).load_state_dict(lone.state_dict())
        elif way == "checkpoint":
            optimizer.save_checkpoint(tmp_path)
            optimizer.load_checkpoint(tmp_path)
        elif way == "broadcast":
            hvd.broadcast_optimizer_state(optimizer, 1)
        else:
            state = TorchState(model, optimizer, scheduler=scheduler)
            state.restore()
            state.sync()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            train(model, optimizer, own_loss, [step])
            scheduler.step()
        train(reference, lone, combined_loss, [step])
        its_scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.1 / 16
    assert_same_weights(model, reference)


VIEWS = {
    "rows": lambda memory: memory.split(3),
    "columns": lambda memory: memory.split(3, dim=1),
    "shared: all": lambda memory: (memory, memory),
    "shared: a row": lambda memory: (memory[:2], memory[1:]),
    "shared: an element": lambda memory: (memory[:, 2], memory[1]),
}


@pytest.mark.parametrize("views", VIEWS)
@pytest.mark.parametrize("tied", ["before wrapping", "afterwards"])
def test_views_of_one_buffer_are_sharded_unless_they_overlap(views, tied):
    def train_views(wrap):
        memory = torch.arange(20.0).view(4, 5)
        weights = [nn.Parameter(each.clone()) for each in VIEWS[views](memory)]
        optimizer = optim.SGD(weights, 0.125, momentum=0.5)
        optimizer = wrap(optimizer) if tied == "afterwards" else optimizer
        for weight, view in zip(weights, VIEWS[views](memory)):
            weight.data = view
        optimizer = optimizer if tied == "afterwards" else wrap(optimizer)
        train(weights, optimizer, lambda *_: sum(each.square().sum() for each in weights), range(2))
        return memory

    if views.startswith("shared"):
        with pytest.raises(ValueError, match="shares memory with another"):
            train_views(hvd.ShardedOptimizer)
    else:
        assert torch.equal(train_views(hvd.ShardedOptimizer), train_views(lambda each: each))
