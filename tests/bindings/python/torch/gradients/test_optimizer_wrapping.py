"""What DistributedOptimizer keeps of the optimizer that it wraps, and of Horovod's names."""

import copy
import importlib
import io
import pickle

import pytest
import torch
from sample_models import (
    OPTIMIZERS,
    assert_same_weights,
    combined_loss,
    distributed,
    make_model,
    own_loss,
    plain,
    train,
    trained_in_one_process,
)
from torch import nn, optim

import horovod.torch as hvd
from horovod.torch.optimizer import _DistributedOptimizer

pytestmark = pytest.mark.usefixtures("on_every_rank")

# These two need sparse gradients or a closure, and are tested with those.
OTHERS = ("Optimizer", "SparseAdam", "LBFGS")
CLASSES = [
    name
    for name, value in vars(optim).items()
    if isinstance(value, type) and issubclass(value, optim.Optimizer) and name not in OTHERS
]


def test_every_class_of_pytorch_goes_on_from_its_state():
    assert len(CLASSES) >= 11
    for name in CLASSES:
        kind = getattr(optim, name)
        model, reference = make_model(), make_model()
        # Some classes take only matrices.
        optimizer, expected = (kind([each[3].weight], lr=0.01) for each in (model, reference))
        train(model, optimizer, combined_loss, range(2))
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        train(model, optimizer, own_loss, range(2, 4))
        train(reference, expected, combined_loss, range(4))
        assert isinstance(optimizer, kind)
        assert optimizer.defaults == expected.defaults
        assert_same_weights(model, reference)


def test_a_class_may_require_arguments():
    class SignDescent(optim.Optimizer):
        def __init__(self, parameters, stride):
            super().__init__(parameters, {})
            self.stride = stride

        def step(self):
            weight = self.param_groups[0]["params"][0]
            weight.data -= self.stride * weight.grad.sign()
            return "stepped"

    weight = nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(SignDescent([weight], 0.5))
    (weight * (9 if hvd.rank() == 0 else -1)).sum().backward()
    assert optimizer.step() == "stepped"
    assert weight.item() == -0.5


def test_the_result_shows_its_options_and_shares_the_groups():
    model, original = plain()
    optimizer = hvd.DistributedOptimizer(
        original, model.named_parameters(), hvd.Compression.none, 3, hvd.Average, 2.0, 0, None, True
    )
    assert type(optimizer).__module__ == "horovod.torch.optimizer"
    assert optimizer.param_groups[0] is original.param_groups[0]
    assert optimizer.backward_passes_per_step == 3
    assert optimizer.op == hvd.Average
    assert optimizer.gradient_predivide_factor == 2.0
    assert optimizer.sparse_as_dense is True
    assert optimizer.process_set is hvd.global_process_set
    assert optimizer._parameter_names == {each: name for name, each in model.named_parameters()}


def test_default_names_give_the_group_and_the_index():
    a, b, c = (nn.Parameter(torch.zeros(1)) for _ in range(3))
    optimizer = hvd.DistributedOptimizer(optim.SGD([{"params": [a]}, {"params": [b, c]}], lr=1))
    names = [optimizer._parameter_names[each] for each in (a, b, c)]
    assert names == ["allreduce.noname.0.0", "allreduce.noname.1.0", "allreduce.noname.1.1"]


@pytest.mark.parametrize("way", ["deepcopy", "pickle"])
def test_a_copy_keeps_the_state_and_goes_on_reducing(way):
    pair = distributed(OPTIMIZERS["AdamW"], groups=2, gradient_predivide_factor=2.0)
    train(*pair, own_loss, range(2))
    model, optimizer = (
        copy.deepcopy(pair) if way == "deepcopy" else pickle.loads(pickle.dumps(pair))
    )
    train(model, optimizer, own_loss, range(2, 5))
    assert optimizer.gradient_predivide_factor == 2.0
    assert_same_weights(model, trained_in_one_process(make_optimizer=OPTIMIZERS["AdamW"]))


def test_a_state_dict_moves_between_plain_and_distributed_optimizers():
    def hand_over(source, target):
        file = io.BytesIO()
        torch.save([each.state_dict() for each in source], file)
        for each, state in zip(target, torch.load(io.BytesIO(file.getvalue()))):
            each.load_state_dict(state)
        return target

    first = plain()
    train(*first, combined_loss, range(2))
    second = hand_over(first, distributed())
    train(*second, own_loss, range(2, 4))
    third = hand_over(second, plain())
    train(*third, combined_loss, [4])
    assert_same_weights(third[0], trained_in_one_process())


def test_horovods_modules_hold_the_public_names():
    homes = {
        "optimizer": ["DistributedOptimizer"],
        "sync_batch_norm": ["SyncBatchNorm"],
        "compression": ["Compression"],
        "functions": ["broadcast_parameters", "broadcast_optimizer_state", "broadcast_object"],
        "mpi_ops": ["synchronize", "allreduce", "Adasum", "rank"],
    }
    for home, names in homes.items():
        for name in names:
            assert (
                getattr(importlib.import_module(f"horovod.torch.{home}"), name) is vars(hvd)[name]
            )
    assert hvd.compression.NoneCompressor is hvd.Compression.none
    assert hvd.compression.FP16Compressor is hvd.Compression.fp16
    assert hvd.compression.Compressor in hvd.Compression.bf16.__mro__


def test_only_a_wrapper_is_an_instance_of_the_class_that_ludwig_imports():
    original = optim.SGD(make_model().parameters(), lr=0.1)
    assert isinstance(hvd.DistributedOptimizer(original), _DistributedOptimizer)
    assert not isinstance(original, _DistributedOptimizer)
