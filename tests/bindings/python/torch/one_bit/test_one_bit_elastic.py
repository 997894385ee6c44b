"""1-bit Adam in a real elastic job, which loses a worker, grows and shrinks after the warm-up."""

import pytest
from elastic_job import elastic_python, run_elastic, told

PROGRAM = """
import torch
import horovod.torch as hvd

@hvd.elastic.run
def train(state):
    while (step := len(state.sizes)) < 200:
        if step == 20:
            resize(state, 3, "localhost:2,127.0.0.1:1")
        if step == 40:
            resize(state, 2, "localhost:1,127.0.0.1:1")
        if (step, hvd.rank()) == (15, 0) and is_first_time("death"):
            die()
        optimizer.zero_grad()
        (model.weight - 1 + 0.1 * torch.randn(40, 40)).square().sum().backward()
        optimizer.step()
        weights = hvd.allgather(model.weight.detach()[None])
        assert (weights == weights[0]).all()
        state.sizes.append(len(weights))
        state.commit()

hvd.init()
torch.manual_seed(os.getpid())
model = torch.nn.Linear(40, 40, bias=False)
optimizer = hvd.OneBitAdam(model.parameters(), 0.02, warmup_steps=10)
state = hvd.elastic.TorchState(model, optimizer, sizes=[])
train(state)
steps = optimizer.state[model.weight]["step"]
tell((state.sizes[20:], steps, (model.weight - 1).abs().mean().item()))
"""


@pytest.mark.slow
def test_ranks_stay_identical_and_converge_through_changes_of_size(tmp_path):
    first, second = told(run_elastic(tmp_path, "localhost:2", elastic_python(PROGRAM)))
    assert (tmp_path / "death").exists()
    assert first == second
    sizes, steps, distance = first
    assert (sizes, steps) == ([3] * 20 + [2] * 160, 200)
    assert distance < 0.1
