"""horovod.spark on real PySpark. Each executor is a JVM of its own, on one host of the cluster."""

import contextlib
import io
import os
import re
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import pytest
from doc_snippets import snippets
from driver_process import DriverProcess, job_processes
from lab import Cluster
from lab.host import CHECKOUT, wait_until

import horovod.spark
from horovod.runner import RankError

EXAMPLES = str(CHECKOUT / "examples")
EXECUTORS = 3
DISCOVERY = """#!/bin/sh
echo '{"name": "gpu", "addresses": ["0", "1", "2"]}'
"""


def start_spark():
    from pyspark.sql import SparkSession

    Path("gpus.sh").write_text(DISCOVERY)
    Path("gpus.sh").chmod(0o755)
    options = {
        "spark.ui.enabled": "false",
        "spark.executor.memory": "512m",
        "spark.executor.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.executorEnv.FROM_SPARK": "executor",
        "spark.default.parallelism": "2",
        "spark.worker.resource.gpu.amount": "3",
        "spark.worker.resource.gpu.discoveryScript": os.path.abspath("gpus.sh"),
        "spark.executor.resource.gpu.amount": "1",
        "spark.task.resource.gpu.amount": "1",
    }
    builder = SparkSession.builder.master(f"local-cluster[{EXECUTORS},1,512]")
    builder.config(map=options).getOrCreate()


@pytest.fixture(scope="module")
def driver():
    # Spark's workers write beside Spark, unless they are told that this is a test.
    variables = {"SPARK_TESTING": "1", "SPARK_SCALA_VERSION": "2.13", "OMP_NUM_THREADS": "1"}
    with Cluster(1, sshd=False) as cluster:
        process = DriverProcess(cluster.hosts[0], variables=variables)
        with contextlib.closing(process):
            cloudpickle.register_pickle_by_value(sys.modules[__name__])
            process.call(start_spark)
            yield process


@pytest.fixture
def on_spark(driver):
    yield driver
    wait_until(lambda: not job_processes(driver.host), "the job's processes to end")
    driver.call(await_idle_spark)


def context():
    from pyspark import SparkContext

    return SparkContext.getOrCreate()


def await_idle_spark():
    while context().statusTracker().getActiveJobsIds():
        time.sleep(0.05)


def join():
    from horovod.common import exports as hvd

    hvd.init()
    return hvd


def gather(value):
    from horovod.common.objects import allgather_object

    return allgather_object(value)


def ancestor(mark):
    """The nearest one whose command has that mark."""
    pid = os.getpid()
    while mark not in Path(f"/proc/{pid}/cmdline").read_text():
        pid = int(re.search(r"PPid:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    return pid


def is_first_time(name):
    with contextlib.suppress(FileExistsError):
        Path.home().joinpath(name).touch(exist_ok=False)
        return True
    return False


def test_the_tasks_of_a_host_form_one_host_and_results_come_by_rank(on_spark):
    def work(first, second):
        hvd = join()
        return hvd.rank(), hvd.local_rank(), hvd.cross_size(), gather(first * hvd.rank() + second)

    results = horovod.spark.run(work, args=(10,), kwargs={"second": 1}, num_proc=3)
    assert results == [(rank, rank, 1, [1, 11, 21]) for rank in range(3)]


def test_a_rank_has_its_own_tasks_setting_and_not_the_drivers(on_spark):
    def work():
        from horovod.spark.task import get_available_devices

        names = "FROM_SPARK", "FROM_DRIVER", "HOROVOD_CACHE_CAPACITY", "GIVEN"
        return os.getcwd(), get_available_devices(), [os.environ.get(name) for name in names]

    os.environ.update(FROM_DRIVER="1", HOROVOD_CACHE_CAPACITY="7")
    text = "it's $HOME; `id` \u00e9\n"
    directories, devices, values = zip(*horovod.spark.run(work, env={"GIVEN": text}))
    assert len(set(directories)) == 2  # Spark's default parallelism, and an executor for each.
    assert all(len(each) == 1 and each[0] in "012" for each in devices)
    assert list(values) == [["executor", None, "7", text]] * 2
    assert horovod.spark.task.get_available_devices() == []


def test_a_ranks_own_setting_holds_while_the_function_is_loaded(on_spark):
    class DirectoryAtLoading:
        def __reduce__(self):
            return os.getcwd, ()

    pairs = horovod.spark.run(lambda early: (early, os.getcwd()), args=(DirectoryAtLoading(),))
    assert pairs[0][0] == pairs[0][1] != pairs[1][0] == pairs[1][1]


def test_ranks_import_what_spark_ships(on_spark):
    Path("shipped").mkdir()
    Path("shipped/by_spark.py").write_text("ANSWER = 42")
    context().addPyFile("shipped/by_spark.py")
    assert horovod.spark.run(lambda: __import__("by_spark").ANSWER) == [42, 42]


def test_output_goes_to_the_streams_with_tags(on_spark):
    def work():
        print("out")
        print("err", file=sys.stderr)

    out, err = io.StringIO(), io.StringIO()
    horovod.spark.run(work, stdout=out, stderr=err, executable=sys.executable, nics={"eth0"})
    assert sorted(out.getvalue().splitlines()) == ["[0]<stdout>:out", "[1]<stdout>:out"]
    assert sorted(err.getvalue().splitlines()) == ["[0]<stderr>:err", "[1]<stderr>:err"]


def test_an_exception_names_its_rank_and_spares_the_callers_job_group(on_spark):
    def work():
        if join().rank() == 1:
            raise KeyError("no such digit")
        gather(None)

    context().setJobGroup("the caller's", "")
    with pytest.raises(RankError, match="no such digit") as caught:
        horovod.spark.run(work)
    assert caught.value.rank == 1
    assert isinstance(caught.value.__cause__, KeyError)
    assert context().getLocalProperty("spark.jobGroup.id") == "the caller's"


def test_a_killed_task_ends_a_static_job(on_spark):
    def work():
        if join().rank() == 0:
            os.kill(ancestor("pyspark.daemon"), signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(RankError, match=r"h1-task0\.0"):
        horovod.spark.run(work)


def test_too_few_cores_are_a_timeout_that_counts_the_tasks(on_spark):
    with pytest.raises(TimeoutError, match=rf"\d of {EXECUTORS + 1} are running"):
        horovod.spark.run(print, num_proc=EXECUTORS + 1, start_timeout=2)


def test_cancelling_the_job_group_ends_the_job(on_spark):
    import threading

    def work():
        Path.home().joinpath("running").touch()
        time.sleep(600)

    def cancel():
        while not Path("running").exists():
            time.sleep(0.05)
        for number in range(100):
            context().cancelJobGroup(f"horovod.spark.run.{number}")

    threading.Thread(target=cancel).start()
    with pytest.raises(RankError, match=r"Spark ended the job group horovod\.spark\.run\.\d+"):
        horovod.spark.run(work)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"num_proc": 0}, "num_proc must be a whole number"),
        ({"num_proc": "2"}, "num_proc must be a whole number"),
        ({"start_timeout": "soon"}, "start_timeout must be a number"),
        ({"num_proc": 2, "min_num_proc": 3}, "must be from min_num_proc"),
        ({"reset_limit": -1}, "--reset-limit"),
    ],
)
def test_a_bad_argument_is_named(on_spark, arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        horovod.spark.run_elastic(print, **arguments)


def test_the_example_trains(on_spark):
    out = io.StringIO()
    context().addPyFile(f"{EXAMPLES}/pytorch_mnist.py")

    def train():
        sys.argv[1:] = ["--epochs", "2"]
        __import__("pytorch_mnist").main()

    horovod.spark.run(train, stdout=out)
    assert "with 2 rank(s)" in out.getvalue()
    assert float(re.search(r"held-out images: ([\d.]+)%", out.getvalue())[1]) > 90


def test_the_elastic_example_outlives_a_killed_worker(on_spark):
    def train():
        sys.path.append(EXAMPLES)
        sys.argv[1:] = ["--epochs", "3"]
        example = __import__("pytorch_mnist_elastic")
        report = example.report

        def report_or_die(line):
            report(line)
            if line == "Epoch 1/3" and example.hvd.rank() == 1 and is_first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)

        example.report = report_or_die
        example.main()

    out = io.StringIO()
    horovod.spark.run_elastic(train, stdout=out)
    assert Path("killed").exists()
    assert out.getvalue().count("Training with 2 rank(s)") == 2
    assert float(re.search(r"held-out images: ([\d.]+)%", out.getvalue())[1]) > 90


def count_steps(mishap):
    from horovod.common import elastic, life_cycle, objects

    hvd = join()
    state = elastic.ObjectState(objects.broadcast_object, hvd.rank, step=0)

    def train(state):
        while state.step < 6:
            if state.step == 3:
                mishap(hvd)
            gather(None)
            state.step += 1
            state.commit()

    elastic.run_fn(train, life_cycle.rejoin)(state)
    return state.step, hvd.local_rank(), os.environ["HOROVOD_HOSTNAME"]


def test_sparks_retry_replaces_a_killed_task(on_spark):
    def kill_task(hvd):
        if hvd.rank() == 1 and is_first_time("task killed"):
            os.kill(ancestor("pyspark.daemon"), signal.SIGKILL)
            time.sleep(600)

    with pytest.warns(DeprecationWarning, match="min_num_proc"):
        results = horovod.spark.run_elastic(count_steps, args=(kill_task,), min_np=2)
    assert [result[:2] for result in results] == [(6, 0), (6, 0)]
    assert [result[2][-2:] for result in results] == [".0", ".1"]


def test_a_blacklisted_task_makes_way_for_a_new_attempt(on_spark):
    def fail_in_first_attempt(hvd):
        if os.environ["HOROVOD_HOSTNAME"].endswith("task1.0"):
            os._exit(3)

    results = horovod.spark.run_elastic(count_steps, args=(fail_in_first_attempt,))
    assert results == [(6, 0, "h1-task0.0"), (6, 0, "h1-task1.1")]


def test_results_that_take_long_to_load_fail_no_task(on_spark):
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (2.5,)

    def work():
        join()
        return SlowToLoad()

    assert horovod.spark.run_elastic(work) == [None, None]
    tracker = context().statusTracker()
    groups = [f"horovod.spark.run.{number}" for number in range(100)]
    last_job = max(job for group in groups for job in tracker.getJobIdsForGroup(group))
    (stage,) = tracker.getJobInfo(last_job).stageIds
    assert tracker.getStageInfo(stage).numFailedTasks == 0


def test_an_elastic_job_does_without_the_tasks_that_have_no_core(on_spark):
    results = horovod.spark.run_elastic(count_steps, args=(id,), max_num_proc=EXECUTORS + 2)
    assert 2 <= len(results) <= EXECUTORS
    assert {result[:2] for result in results} == {(6, 0)}


def test_the_manuals_snippet_runs(driver):
    (snippet,) = snippets("guides/spark.md", "python")

    def run():
        names = {}
        exec(snippet, names)
        return names["results"]

    assert driver.call(run) == [3.0, 3.0]
