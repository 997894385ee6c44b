import importlib

import pytest

import horovod.spark
from horovod.spark.runner import _group_by_host
from horovod.spark.task import Task, TaskEnvironment


@pytest.mark.parametrize("module", ["keras", "torch", "lightning", "common.store"])
def test_importing_an_estimator_says_that_it_is_left_out(module):
    with pytest.raises(ImportError, match="estimators, which Roundel leaves out"):
        importlib.import_module(f"horovod.spark.{module}")


@pytest.mark.parametrize("run", [horovod.spark.run, horovod.spark.run_elastic])
def test_a_job_needs_a_context(run):
    with pytest.raises(Exception, match="Could not find an active SparkContext"):
        run(print)


def test_ranks_are_consecutive_on_a_host_and_task_0_has_the_first():
    def task(partition, host):
        environment = TaskEnvironment(f"/{partition}", {"A": "1", "B": str(partition)})
        return Task(partition, 0, f"{host}{partition}", (host,), environment)

    tasks = [task(3, "a"), task(2, "b"), task(1, "a"), task(0, "b")]
    slots, environments = _group_by_host(tasks)
    assert list(slots.items()) == [("b0", 2), ("a1", 2)]
    assert environments == [("/0", {}), ("/2", {"B": "2"}), ("/1", {}), ("/3", {"B": "3"})]
