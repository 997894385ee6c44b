"""Reads the recipes of the page on training tools, and checks what their ranks did."""

import pickle
from pathlib import Path

import numpy as np
from doc_snippets import snippets

# Code to run before a recipe in PyTorch. Each rank records the inputs and the weights of each
# training step of its linear layer, in its current folder.
OBSERVER = """
def observe(folder="."):
    import os, pathlib, pickle, torch

    path, steps = pathlib.Path(folder, "steps-" + os.environ["HOROVOD_RANK"]), []

    def record(module, arguments):
        if isinstance(module, torch.nn.Linear) and torch.is_grad_enabled():
            weights = torch.cat([module.weight[0], module.bias])
            steps.append((arguments[0].tolist(), weights.tolist()))
            path.write_bytes(pickle.dumps(steps))

    torch.nn.modules.module.register_module_forward_pre_hook(record)
"""


def recipe(heading, language="python"):
    """The one block in this language under this heading."""
    (block,) = snippets("guides/training-tools.md", language, heading)
    return block


def changed(source, old, new):
    assert source.count(old) == 1
    return source.replace(old, new)


def observed_steps(folder):
    """For each of two ranks, a list of the inputs and the weights before each step."""
    return [pickle.loads(Path(folder, f"steps-{rank}").read_bytes()) for rank in range(2)]


def assert_trained_together(ranks, steps, rate=0.1):
    """The ranks had different halves of the 64 rows, and one process's weights at each step."""
    assert [len(each) for each in ranks] == [steps, steps]
    first, second = ([tuple(row) for rows, _ in each for row in rows] for each in ranks)
    for epoch in range(0, len(first), 32):
        assert len({*first[epoch : epoch + 32], *second[epoch : epoch + 32]}) == 64
    expected = ranks[0][0][1]
    for step in zip(*ranks):
        for _, weights in step:
            np.testing.assert_allclose(weights, expected, atol=1e-5)
        expected = _after_a_step(expected, [row for rows, _ in step for row in rows], rate)


def assert_trained_alone(ranks, rate=0.1):
    """Each rank's first step follows from its own batch, and the ranks end apart."""
    for (rows, before), (_, after), *_ in ranks:
        np.testing.assert_allclose(after, _after_a_step(before, rows, rate), atol=1e-5)
    first, second = (each[-1][1] for each in ranks)
    assert first != second


def _after_a_step(weights, rows, rate):
    """SGD on the mean squared error, where the target is the sum of a row. The bias comes last."""
    with_ones = np.pad(rows, [(0, 0), (0, 1)], constant_values=1)
    errors = with_ones @ weights - np.sum(rows, 1)
    return weights - rate * 2 * errors @ with_ones / len(rows)
