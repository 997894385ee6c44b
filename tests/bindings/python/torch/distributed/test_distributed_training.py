"""DDP, FSDP2 and distributed checkpoints on the backend "hvd", against one process."""

import functools
import time

import pytest
import torch
import torch.distributed as dist
from hvd_groups import join_world
from marks import since
from torch import nn

pytestmark = since(2, 6)
needs_fsdp2_on_cpus = since(2, 8)
BATCH = 12


@pytest.fixture(params=[(2,), (3,), (2, 2)], ids=["2ranks", "3ranks", "4ranks"])
def on_each_size(request, shared_job):
    return shared_job(request.param, "shm")


def new_model(seed=0):
    """No size divides by 2, 3 or 4, and the last layer has fewer rows than there are ranks."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 11), nn.Linear(11, 1)).double()


def new_optimizer(model):
    return torch.optim.Adam(model.parameters(), lr=0.05)


def train(model, optimizer, steps, rank=0, size=1):
    """Returns this rank's losses."""
    losses = []
    for step in steps:
        batch = torch.randn(BATCH, 6, generator=torch.Generator().manual_seed(step)).double()
        own = batch[rank::size]
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(own[:, :5]), own[:, 5:])
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_trains_like_one_process(model):
    train(model, new_optimizer(model), range(4), *join_world())
    alone = new_model()
    train(alone, new_optimizer(alone), range(4))
    weights = [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]
    torch.testing.assert_close(weights, list(alone.parameters()))


def shard(model, *shape):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
    return model


def test_ddp_ends_with_the_weights_of_one_process(on_each_size):
    rank, _ = join_world()
    for options in ({"bucket_cap_mb": 1e-4}, {"find_unused_parameters": True}):
        assert_trains_like_one_process(
            nn.parallel.DistributedDataParallel(new_model(seed=rank), **options)
        )


def test_powersgd_with_many_buckets_gives_the_gradients_of_one_process(on_two_ranks):
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    rank, _ = join_world()
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(6))).double()
    batch = torch.randn(4, 64).double()
    # The gradients of four samples have rank 4, which an approximation of rank 4 meets exactly.
    expected = torch.autograd.grad(layers(batch).square().mean(), list(layers.parameters()))
    model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1e-3)
    state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    layers[2 + rank].weight.register_hook(lambda _: time.sleep(0.02))
    for _ in range(5):
        model.zero_grad()
        model(batch[rank::2]).square().mean().backward()
    assert len(state.q_memory_dict) == 6
    torch.testing.assert_close([each.grad for each in layers.parameters()], list(expected))


def test_ddp_divides_by_the_ranks_that_still_have_data(on_two_ranks):
    rank, _ = join_world()
    layer = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1).eval())
    model = nn.parallel.DistributedDataParallel(layer)
    gradients = []
    layer[0].weight.data.fill_(1)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.tensor([[2.0 + 2 * rank]])).backward()
            gradients.append(layer[0].weight.grad.item())
    assert gradients == pytest.approx([3, 4][: 1 + rank], rel=1e-4)


@needs_fsdp2_on_cpus
def test_fsdp2_ends_with_the_weights_of_one_process(on_each_size):
    _, size = join_world()
    assert_trains_like_one_process(shard(new_model(), size))


@needs_fsdp2_on_cpus
def test_fsdp2_shards_within_hosts_and_copies_between_them(on_two_hosts):
    join_world()
    assert_trains_like_one_process(shard(new_model(), 2, 2))


def test_a_failed_allreduce_is_an_error_in_ddps_backward(on_two_ranks):
    rank, _ = join_world()
    model = nn.parallel.DistributedDataParallel(new_model(), process_group=dist.new_group())
    loss = model(torch.ones(1, 5).double()).sum()
    stray = functools.partial(dist.all_reduce, torch.ones(1).double(), group=model.process_group)
    with pytest.raises(RuntimeError, match="shape"):
        loss.backward() if rank == 0 else stray()


def train_from_checkpoint(folder, steps):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    rank, size = join_world()
    model = shard(new_model(seed=steps.start), size)
    optimizer = new_optimizer(model)

    def state():
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer)))

    if steps.start > 0:
        checkpoint.load(saved := state(), checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optim"]
        )
    losses = train(model, optimizer, steps, rank, size)
    checkpoint.save(state(), checkpoint_id=folder / "later" if steps.start else folder)
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    alone = new_model()
    expected = train(alone, new_optimizer(alone), range(steps.stop))
    torch.testing.assert_close(losses, expected[steps.start :])


@needs_fsdp2_on_cpus
def test_a_checkpoint_of_4_ranks_resumes_on_3_with_the_same_losses(shared_job, tmp_path):
    shared_job((2, 2), "shm").call(functools.partial(train_from_checkpoint, tmp_path, range(3)))
    shared_job((3,), "shm").call(functools.partial(train_from_checkpoint, tmp_path, range(3, 7)))
