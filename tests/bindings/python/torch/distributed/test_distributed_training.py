"""DDP, FSDP2 and distributed checkpoints on the backend "hvd", against one process."""

import functools

import pytest
import torch
import torch.distributed as dist
from hvd_groups import join_world, leaving_no_sets
from marks import since
from torch import nn

pytestmark = since(2, 16)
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


def test_fsdp2_ends_with_the_weights_of_one_process(on_each_size):
    _, size = join_world()
    assert_trains_like_one_process(shard(new_model(), size))


def test_fsdp2_shards_within_hosts_and_copies_between_them(on_two_hosts):
    join_world()
    with leaving_no_sets():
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


def test_a_checkpoint_of_4_ranks_resumes_on_3_with_the_same_losses(shared_job, tmp_path):
    shared_job((2, 2), "shm").call(functools.partial(train_from_checkpoint, tmp_path, range(3)))
    shared_job((3,), "shm").call(functools.partial(train_from_checkpoint, tmp_path, range(3, 7)))
