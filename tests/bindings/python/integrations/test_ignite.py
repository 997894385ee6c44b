"""pytorch-ignite on its Horovod backend."""

import sys

import pytest
from doc_snippets import run_on_ranks
from own_job import clean_environment, run_command
from recipes import (
    OBSERVER,
    assert_trained_alone,
    assert_trained_together,
    changed,
    observed_steps,
    recipe,
)
from shared_job import SharedJob

RECIPE = recipe("Ignite")


@pytest.fixture(scope="module")
def on_three_ranks():
    job = SharedJob((3,), clean_environment())
    yield job
    job.finish()


def test_the_recipe_equals_one_process(tmp_path):
    run_on_ranks(tmp_path, OBSERVER, "observe()", RECIPE)
    assert_trained_together(observed_steps(tmp_path), steps=8)


def test_without_the_backend_each_rank_trains_alone(tmp_path):
    run_on_ranks(tmp_path, OBSERVER, "observe()", changed(RECIPE, 'backend="horovod"', ""))
    assert_trained_alone(observed_steps(tmp_path))


def test_parallel_starts_the_ranks_itself(tmp_path):
    source = changed(RECIPE, '"horovod"', '"horovod", nproc_per_node=2')
    source = changed(source, "run(train)", f"run(lambda i: (observe({str(tmp_path)!r}), train(i)))")
    result = run_command([sys.executable, "-c", OBSERVER + source])
    assert result.returncode == 0, result.stderr
    assert_trained_together(observed_steps(tmp_path), steps=8)


@pytest.mark.parametrize("group", [[0, 2], [0, 1, 2]], ids=["some", "all"])
def test_a_list_of_ranks_serves_as_a_group_again_and_again(on_three_ranks, group):
    import ignite.distributed as idist
    import torch

    rank = idist.get_rank()
    expected = group if rank in group else [rank]
    for each in (group, group, idist.new_group(group)):
        assert idist.all_gather(torch.tensor([rank]), group=each).tolist() == expected
    shapes = [[member + 1] for member in group]
    parts = idist.utils.all_gather_tensors_with_shapes(torch.ones(rank + 1), shapes, group)
    assert [len(part) - 1 for part in parts] == expected


def test_its_collectives_cover_all_ranks(on_three_ranks):
    import ignite.distributed as idist

    rank = idist.get_rank()
    assert (idist.backend(), idist.get_world_size(), idist.get_nnodes()) == ("horovod", 3, 1)
    results = {"SUM": 9, "AVERAGE": 3, "MIN": 2, "MAX": 4, "PRODUCT": 24}
    assert {op: idist.all_reduce(rank + 2.0, op) for op in results} == results
    assert idist.all_gather("x" * (rank + 1)) == ["x", "xx", "xxx"]
    assert idist.all_gather({"rank": rank}) == [{"rank": each} for each in range(3)]
    assert idist.broadcast("text" if rank == 1 else None, src=1, safe_mode=True) == "text"


def test_metrics_equal_those_of_all_the_data(on_three_ranks):
    import ignite.distributed as idist
    import torch
    from ignite import metrics
    from ignite.engine import Engine

    generator = torch.Generator().manual_seed(0)
    scores, labels = torch.randn(60, 3, generator=generator), torch.arange(60) % 3
    evaluator = Engine(lambda _, batch: batch)
    loss = torch.nn.functional.cross_entropy
    metrics.Accuracy().attach(evaluator, "accuracy")
    metrics.Loss(loss).attach(evaluator, "loss")
    metrics.ConfusionMatrix(3).attach(evaluator, "matrix")
    metrics.EpochMetric(lambda x, y: loss(x, y).item()).attach(evaluator, "gathered")
    data = torch.utils.data.TensorDataset(scores, labels)
    loader = idist.auto_dataloader(data, batch_size=15)
    assert sum(len(each) for _, each in loader) == 20
    results = evaluator.run(loader).metrics
    guesses = scores.argmax(1)
    assert results["accuracy"] == pytest.approx((guesses == labels).double().mean().item())
    assert results["loss"] == pytest.approx(loss(scores, labels).item())
    assert results["gathered"] == pytest.approx(loss(scores, labels).item())
    assert results["matrix"].flatten().tolist() == torch.bincount(3 * labels + guesses).tolist()
