"""ShardedOptimizer, beside plain PyTorch in one process on the combined batches."""

import copy
import math
import weakref

import pytest
import torch
from marks import needs_simulated_cuda
from sample_models import (
    OPTIMIZERS,
    assert_close,
    assert_same_weights,
    combined_loss,
    loss_on,
    make_model,
    own_loss,
    plain,
    sharded,
    train,
    trained_in_one_process,
)
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import horovod.torch as hvd

ADAMW = OPTIMIZERS["AdamW"]
ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"
at_each_stage = pytest.mark.parametrize("stage", [1, 2])


@pytest.fixture
def on_three_ranks(shared_job):
    return shared_job((3,), "shm")


def wrap(model, optimizer, stage, **options):
    return hvd.ShardedOptimizer(
        optimizer, model.named_parameters(), stage=stage, **{"bucket_bytes": 64, **options}
    )


def assert_equal_on_all_ranks(model):
    weights = [each.detach().flatten().tolist() for each in model.parameters()]
    assert hvd.allgather_object(weights) == [weights] * hvd.size()


@at_each_stage
def test_ranks_end_with_the_weights_of_one_process(on_every_layout, stage):
    model = make_model(seed=hvd.rank())  # Its tensors have 54, 3, 24 and 2 elements.
    optimizer = wrap(model, ADAMW(model.parameters()), stage)
    hvd.broadcast_parameters(model.state_dict(), root_rank=0)
    hvd.broadcast_optimizer_state(optimizer, root_rank=0)
    train(model, optimizer, own_loss)

    assert_same_weights(model, trained_in_one_process(make_optimizer=ADAMW))
    assert_equal_on_all_ranks(model)
    for parameter in model.parameters():
        own = torch.arange(parameter.numel()).tensor_split(hvd.size())[hvd.rank()]
        assert optimizer.state[parameter]["exp_avg"].shape == own.shape


@at_each_stage
def test_weights_of_several_megabytes_are_gathered_in_place(on_every_layout, stage):
    weights = [nn.Parameter(torch.zeros(count)) for count in (3_000_001, 1, 0, 70_001)]
    optimizer = hvd.ShardedOptimizer(optim.SGD(weights, lr=1), op=hvd.Sum, stage=stage)
    sum((each * torch.arange(len(each))).sum() for each in weights).backward()
    optimizer.step()
    for each in weights:
        assert torch.equal(each.detach(), -hvd.size() * torch.arange(len(each)).float())


@at_each_stage
@pytest.mark.parametrize("kind", ELEMENTWISE.split())
def test_each_elementwise_optimizer_of_pytorch(on_three_ranks, kind, stage):
    def make(parameters):
        return getattr(optim, kind)(parameters, lr=0.01)

    model, optimizer = sharded(make, stage=stage)
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process(make_optimizer=make))


class Signs(optim.Optimizer):
    """Of nobody that we know. It counts its steps in the groups."""

    def __init__(self, parameters, scale_of=lambda gradient: 1):
        super().__init__(parameters, {"lr": 0.01, "count": 0})
        self.scale_of = scale_of

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            for each in group["params"]:
                total = self.state[each].setdefault("total", torch.zeros_like(each))
                total.add_(each.grad)
                each.sub_(group["lr"] / group["count"] * self.scale_of(each.grad) * total.sign())


@at_each_stage
def test_an_unknown_optimizer_is_tried_and_works(on_three_ranks, stage):
    model, optimizer = sharded(Signs, stage=stage)
    train(model, optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process(make_optimizer=Signs))
    assert optimizer.param_groups[0]["count"] == 5


def test_one_that_needs_whole_tensors_is_refused_by_name(on_two_ranks):
    matrices = [nn.Parameter(torch.ones(2, 2))]
    for kind in "LBFGS", "SparseAdam", "Adafactor", "Muon":
        if hasattr(optim, kind):
            with pytest.raises(ValueError, match=f"^{kind} cannot be sharded, since it"):
                hvd.ShardedOptimizer(getattr(optim, kind)(matrices))
    for scale_of in torch.norm, torch.Tensor.dim, lambda gradient: gradient[0, 0]:
        warming_up = Signs(matrices, scale_of)
        warming_up.param_groups[0]["lr"] = 0
        with pytest.raises(ValueError, match=r"^Signs cannot be sharded, since .*trial"):
            hvd.ShardedOptimizer(warming_up)
    assert hvd.ShardedOptimizer(Signs(matrices, torch.norm), check_elementwise=False).param_groups


def test_bad_arguments_are_named(on_two_ranks):
    for options, words in [
        ({"stage": 3}, "FSDP2"),
        ({"op": hvd.Adasum}, "hvd.Average or hvd.Sum"),
        ({"stage": 2, "op": hvd.Max}, "At stage 2"),
        ({"stage": 2, "compression": object}, "hvd.Compression's own"),
        ({"bucket_bytes": -1}, "bucket_bytes"),
        ({"elastic_copies": "2"}, "elastic_copies"),
    ]:
        with pytest.raises(ValueError, match=words):
            sharded(**options)
    _, optimizer = sharded(stage=2)
    for wrapper in hvd.ShardedOptimizer, hvd.DistributedOptimizer:
        with pytest.raises(ValueError, match="distributed already"):
            wrapper(optimizer)
    with pytest.raises(TypeError, match="use save_checkpoint"):
        copy.deepcopy(optimizer)


@at_each_stage
def test_groups_schedulers_closures_and_late_parameters(on_three_ranks, stage):
    def run(loss_of, wrapping):
        model = make_model()
        model[0].bias.requires_grad_(False)
        groups = [{"params": model[0].parameters(), "lr": 0.05}, {"params": [model[3].weight]}]
        optimizer = wrapping(model, ADAMW(groups))
        scheduler = optim.lr_scheduler.CyclicLR(
            optimizer, 0.01, [0.1, 0.02], 2, cycle_momentum=False
        )
        for step in range(6):
            model.zero_grad()
            if step == 2:
                model[0].bias.requires_grad_()
            if step == 4:
                optimizer.add_param_group({"params": [model[3].bias], "weight_decay": 0.5})

            def closure(step=step):
                loss = loss_of(model, step)
                loss.backward()
                return loss

            assert optimizer.step(closure).dim() == 0
            if step < 4:
                scheduler.step()
        return model

    model = run(own_loss, lambda model, optimizer: wrap(model, optimizer, stage))
    assert_same_weights(model, run(combined_loss, lambda model, optimizer: optimizer))


@pytest.mark.parametrize("zeroing", ["optimizer", "module"])
def test_a_group_is_added_after_dropped_passes_though_some_ranks_have_none(on_three_ranks, zeroing):
    def run(ranks, wrapping):
        model = make_model()
        optimizer = wrapping(model, ADAMW(model[0].parameters()))
        for rank in ranks:
            for step in range(rank + 1):
                loss_on(model, step, [rank]).backward()
        (optimizer if zeroing == "optimizer" else model).zero_grad()
        optimizer.add_param_group({"params": model[3].parameters()})
        model.zero_grad()
        if 1 in ranks:
            (loss_on(model, 5, [1]) / len(ranks)).backward()
        optimizer.step()
        return model

    model = run([hvd.rank()], lambda model, optimizer: wrap(model, optimizer, 2))
    assert_same_weights(model, run(range(hvd.size()), lambda model, optimizer: optimizer))


@at_each_stage
def test_passes_are_summed_though_ranks_run_different_numbers(on_three_ranks, stage):
    model, optimizer = sharded(stage=stage, backward_passes_per_step=2)
    reference, lone = plain(ADAMW)
    for step in range(3):
        optimizer.zero_grad()
        lone.zero_grad()
        for rank in range(3):
            for part in range((rank + step) % 3):
                (loss_on(reference, 10 * step + part, [rank]) / 3).backward()
                if rank == hvd.rank():
                    loss_on(model, 10 * step + part, [rank]).backward()
        optimizer.step()
        lone.step()
    assert_same_weights(model, reference)


@at_each_stage
@pytest.mark.parametrize("norm_type", [2, 1, math.inf, "value"])
def test_clipping(on_three_ranks, stage, norm_type):
    model, optimizer = sharded(OPTIMIZERS["SGD"], stage=stage)
    reference, lone = plain(OPTIMIZERS["SGD"])
    for step, limit in enumerate([0.01, 100, 0.1]):
        model.zero_grad()
        lone.zero_grad()
        own_loss(model, step).backward()
        combined_loss(reference, step).backward()
        if norm_type == "value":
            optimizer.clip_grad_value_(limit)
            nn.utils.clip_grad_value_(reference.parameters(), limit)
        else:
            expected = nn.utils.clip_grad_norm_(reference.parameters(), limit, norm_type)
            assert_close(optimizer.clip_grad_norm_(limit, norm_type), expected)
        optimizer.step()
        lone.step()
    assert_same_weights(model, reference)


def test_stage_2_objects_to_what_would_find_no_gradient(on_two_ranks):
    model, optimizer = sharded(stage=2)
    own_loss(model, 0).backward()
    with pytest.raises(RuntimeError, match=r"Call optimizer\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    if hasattr(nn.utils, "clip_grads_with_norm_"):
        with pytest.raises(RuntimeError, match=r"Call optimizer\.clip_grad_norm_"):
            nn.utils.clip_grads_with_norm_(model.parameters(), 1, torch.tensor(2.0))
    model[3].zero_grad()
    with pytest.raises(RuntimeError, match=r"not that of '0\.bias'.*optimizer\.zero_grad"):
        optimizer.step()
    train(model, optimizer, own_loss)  # Which begins by dropping that pass.
    assert_same_weights(model, trained_in_one_process(make_optimizer=ADAMW))
    assert {type(each) for each in model.parameters()} == {nn.Parameter}


@at_each_stage
@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="for CUDA only before 2.3")
def test_all_ranks_skip_a_step_in_which_one_element_overflows(on_three_ranks, stage):
    def run(model, optimizer, loss_of, overflows):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        for step in range(4):
            model.zero_grad()
            loss = loss_of(model, step)
            if overflows and step == 1:
                loss = loss + model[3].bias[1] * math.inf
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 512
        return model

    model = run(*sharded(stage=stage), own_loss, hvd.rank() == 2)
    assert_same_weights(model, run(*plain(ADAMW), combined_loss, True))


@at_each_stage
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_copies_keep_updates_that_16_bits_would_lose(on_three_ranks, stage, dtype):
    weights = nn.Parameter(torch.ones(7, dtype=dtype))
    optimizer = hvd.ShardedOptimizer(optim.Adam([weights], lr=1e-4), stage=stage)
    master = nn.Parameter(torch.ones(7))
    lone = optim.Adam([master], lr=1e-4)
    for step in range(100):
        if step == 50:  # The script's own change must not be undone.
            weights.data[::2] = master.data[::2] = 0.5
        for each, its_optimizer in (weights, optimizer), (master, lone):
            its_optimizer.zero_grad()
            (each * torch.arange(-3, 4)).sum().backward()
            its_optimizer.step()
    assert torch.equal(weights, master.to(dtype))
    assert weights[1] > 1
    assert optimizer.state[weights]["exp_avg"].dtype == torch.float32


@at_each_stage
def test_odd_parameters_and_those_that_only_some_ranks_use(on_three_ranks, stage):
    def make():
        model = make_model().to(memory_format=torch.channels_last)
        model.scale = nn.Parameter(torch.tensor(1.0).double())
        model.turn = nn.Parameter(torch.ones(2, dtype=torch.complex128))
        return nn.ModuleList([model, nn.Embedding(5, 2, sparse=True).double()])

    def loss_of(both, step, rank):
        model, table = both
        extras = [model.scale**2, (model.turn * 1j).abs().sum(), table(torch.tensor([1, 3])).sum()]
        return loss_on(model, step, [rank]) + extras[rank]

    model, reference = make(), make()
    make_optimizer = OPTIMIZERS["momentum"]
    optimizer = wrap(model, make_optimizer(model.parameters()), stage)
    train(model, optimizer, lambda model, step: loss_of(model, step, hvd.rank()))
    reference[1].sparse = False
    lone = make_optimizer(reference.parameters())
    train(reference, lone, lambda model, step: sum(loss_of(model, step, r) for r in range(3)) / 3)
    assert_same_weights(model, reference)
    assert model[0][0].weight.is_contiguous(memory_format=torch.channels_last)


@at_each_stage
def test_a_process_set_shards_among_its_members_and_the_rest_step_alone(
    on_three_ranks, stage, tmp_path
):
    ends = hvd.add_process_set([0, 2])
    model, optimizer = sharded(stage=stage, process_set=ends, gradient_predivide_factor=2.0)
    hvd.broadcast_optimizer_state(optimizer, 2)
    train(model, optimizer, own_loss)
    optimizer.consolidate_state_dict()
    optimizer.save_checkpoint(tmp_path)
    hvd.remove_process_set(ends)
    assert sorted(each.name[-9:] for each in tmp_path.glob("shard-*")) == ["0-of-2.pt", "1-of-2.pt"]
    ranks = [1] if hvd.rank() == 1 else [0, 2]
    expected = trained_in_one_process(lambda model, step: loss_on(model, step, ranks), ADAMW)
    assert_same_weights(model, expected)


def test_stage_2_compresses(on_two_ranks):
    weight = nn.Parameter(torch.zeros(3))
    optimizer = hvd.ShardedOptimizer(optim.SGD([weight], lr=1), None, hvd.Compression.bf16, stage=2)
    (weight * 1.001).sum().backward()
    optimizer.step()
    assert weight.tolist() == [-1] * 3


@pytest.mark.parametrize("reentrant", [None, True])
def test_stage_2_frees_gradients_while_backward_runs(on_two_ranks, reentrant):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(20))
    # In this order the first guess is as wrong as can be.
    optimizer = hvd.ShardedOptimizer(ADAMW(layers[::-1].parameters()), stage=2, bucket_bytes=1024)
    reference = copy.deepcopy(layers)
    lone = ADAMW(reference.parameters())
    storages, most_alive = [], []

    def note(gradient):
        most_alive[-1] = max(most_alive[-1], sum(each() is not None for each in storages))
        storages.append(weakref.ref(gradient.untyped_storage()))

    def backward(model):
        hidden = torch.ones(16, requires_grad=True)
        for layer in model:
            hidden = checkpoint(layer, hidden, use_reentrant=True) if reentrant else layer(hidden)
        hidden.sum().backward()

    for layer in layers:
        layer.weight.register_hook(note if torch.__version__ >= "2.2" else lambda gradient: None)
    for _ in range(2):
        most_alive.append(0)
        backward(layers)
        assert all(each.grad is None for each in layers.parameters())
        optimizer.step()
        lone.zero_grad()
        backward(reference)
        lone.step()
    torch.testing.assert_close(layers.state_dict(), reference.state_dict())
    assert most_alive in ([19, 3], [0, 0] if torch.__version__ < "2.2" else None)


@needs_simulated_cuda
@at_each_stage
@pytest.mark.parametrize("offload", [False, True])
def test_on_gpus_the_state_is_there_or_on_the_host(on_two_gpus, stage, offload):
    def loss_of(weights, step, rank):
        return sum((each * (step + rank + 1) - 1).square().sum() for each in weights)

    reference = [nn.Parameter(torch.linspace(-1, 1, count)) for count in (5, 8)]
    weights = nn.ParameterList(copy.deepcopy(reference)).cuda(hvd.rank())
    optimizer = wrap(weights, ADAMW(weights.parameters()), stage, offload=offload)
    train(weights, optimizer, lambda each, step: loss_of(each, step, hvd.rank()))
    lone = ADAMW(reference)
    train(reference, lone, lambda each, step: (loss_of(each, step, 0) + loss_of(each, step, 1)) / 2)
    for each, expected in zip(weights, reference):
        torch.testing.assert_close(each.detach().cpu(), expected.detach())
        assert optimizer.state[each]["exp_avg"].is_cpu == offload
    optimizer.consolidate_state_dict()
    if hvd.rank() == 0:
        torch.testing.assert_close(optimizer.state_dict()["state"], lone.state_dict()["state"])


def test_stage_2_objects_to_clipping_a_part_of_the_model(on_two_ranks):
    model, optimizer = sharded(stage=2)
    own_loss(model, 0).backward()
    optimizer.synchronize()
    with pytest.raises(RuntimeError, match=r"Call optimizer\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_(model[3].parameters(), 1)


class Optimistic(optim.Optimizer):
    """Keeps the last gradient itself, which is sound as long as `zero_grad` sets None."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.sub_(0.01 * (2 * each.grad - self.state[each].get("last", 0)))
            self.state[each]["last"] = each.grad


def test_stage_2_does_not_overwrite_a_gradient_that_the_state_keeps(on_two_ranks):
    def run(model, optimizer, loss_of):
        for step in range(3):
            optimizer.zero_grad(set_to_none=True)
            loss_of(model, step).backward()
            optimizer.step()
        return model

    model = run(*sharded(Optimistic, stage=2), own_loss)
    assert_same_weights(model, run(*plain(Optimistic), combined_loss))
