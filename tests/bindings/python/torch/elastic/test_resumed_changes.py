"""States that change their objects during training, under --resume-dir."""

import textwrap

import pytest
from launcher_harness import HANG_GUARD, run
from own_job import clean_environment, python

SCRIPT = """
    import copy, torch
    from torch import nn
    from torch.optim import SGD, Adam
    from torch.optim.lr_scheduler import LambdaLR
    import horovod.torch as hvd

    def step(s, wrap, rows):
        inputs = torch.randn(6, 3, generator=torch.Generator().manual_seed(s.step))[rows]
        if s.step == 2:
            {change}
        for each in *s.model.parameters(), s.scale:
            each.grad = None
        s.optimizer.zero_grad()
        (s.model(inputs) * s.scale).square().mean().backward()
        s.optimizer.step()
        s.schedule.step()
        s.step += 1

    def make(holder, wrap):
        torch.manual_seed(0)
        model, scale = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), nn.Parameter(torch.ones(1))
        model[0].requires_grad_(False)
        optimizer = wrap(Adam([*model[1].parameters(), scale], 0.1))
        bits = torch.zeros(4)
        values = dict(scale=scale, schedule=LambdaLR(optimizer, lambda at: 1), step=0)
        values.update(bits=(bits, bits.view(torch.int64)))
        return holder(model=model, optimizer=optimizer, **values)

    @hvd.elastic.run
    def train(state):
        while state.step < 6:
            if state.step == 4 and hvd.size() == 2:
                sys.exit(3)
            step(state, hvd.DistributedOptimizer, slice(hvd.rank(), None, hvd.size()))
            state.commit()

    import types
    torch.set_default_dtype(torch.float64)
    hvd.init()
    state = make(hvd.elastic.TorchState, hvd.DistributedOptimizer)
    train(state)
    alone = make(types.SimpleNamespace, lambda each: each)
    while alone.step < 6:
        step(alone, lambda each: each, slice(None))
    torch.testing.assert_close(*([*s.model.parameters(), s.scale] for s in (state, alone)))
"""
SCHEDULE = "s.schedule = LambdaLR(s.optimizer, lambda at: 0.5**at)"
CHANGES = {
    "a deeper model, with another optimizer": (
        "s.model = nn.Sequential(*s.model, copy.deepcopy(s.model[1])); "
        f"s.optimizer = wrap(SGD([*s.model[1:].parameters(), s.scale], 0.1, 0.9)); {SCHEDULE}"
    ),
    "another group, and another schedule": (
        "s.optimizer.add_param_group(dict(params=s.model[0].requires_grad_().parameters())); "
        + SCHEDULE
    ),
}


def job(folder, ranks, change):
    program = python(textwrap.dedent(SCRIPT).format(change=change))
    options = f"-np={ranks}", f"--resume-dir={folder}"
    return run(*options, *program, env=clean_environment(), timeout=4 * HANG_GUARD, text=True)


@pytest.mark.parametrize("name", CHANGES)
def test_the_resumed_job_has_the_changed_objects_and_the_loose_parameter(tmp_path, name):
    first = job(tmp_path, 2, CHANGES[name])
    assert first.returncode == 3, first.stderr
    second = job(tmp_path, 3, CHANGES[name])
    assert second.returncode == 0, second.stderr
    assert "Resuming from" in second.stderr


def test_an_object_that_cannot_be_stored_is_refused_at_its_first_commit(tmp_path):
    result = job(tmp_path, 1, "s.other = hvd.ShardedOptimizer(Adam(s.model[0].parameters()))")
    assert "--resume-dir cannot store state.other" in result.stderr
