"""What the stall report and `horovodrun --status` say of a rank that waits inside a graph."""

import json
import textwrap
import time

from launcher_harness import eventually, hear, read_until, run, started
from own_job import clean_environment, python
from tf_modes import QUIET

PRELUDE = """
import tensorflow as tf
import horovod.tensorflow as hvd

hvd.init()

def run_graph(build):
    graph = tf.function(build, autograph=False).get_concrete_function()
    print("traced", flush=True)
    graph()
"""


def job(ranks, source, *options):
    program = python(PRELUDE + textwrap.dedent(source))
    return started("-np", str(ranks), *options, *program, env=clean_environment(**QUIET))


def status_of(launcher):
    """Each rank's state and number of pending operations, and whether there is a deadlock."""
    (status,) = json.loads(run("--status", "--json", "--pid", str(launcher.pid)).stdout)["jobs"]
    ranks = [(each["state"], each["pending_operations"]) for each in status["ranks"]]
    return ranks, status["deadlock"] is not None


def test_graphs_that_wait_for_each_other_or_in_a_join_are_a_deadlock():
    source = """
    name = f"term{hvd.rank()}"
    run_graph(hvd.join if hvd.rank() == 2 else lambda: hvd.allreduce(tf.ones(1), name=name))
    """
    with job(3, source, "--stall-check-warning-time-seconds", "4") as launcher:
        hear(launcher, 3)
        assert eventually(lambda: status_of(launcher) == ([("waiting", 1)] * 3, True))
        read_until(launcher.stderr.fileno(), rb"this is a deadlock. Most likely, ")


def test_a_graph_that_still_computes_is_no_deadlock(tmp_path):
    """Each rank has started one op, and rank 1 is busy with the input of the other."""
    source = f"""
    def compute():
        while not os.path.exists({str(tmp_path / "go")!r}):
            pass
        return 1.0

    def build():
        if hvd.rank() == 0:
            return hvd.allreduce(hvd.allreduce(tf.ones(()), name="late"), name="early")
        early = hvd.allreduce(tf.ones(()), name="early")
        return early, hvd.allreduce(tf.py_function(compute, [], tf.float32), name="late")

    tf.config.threading.set_inter_op_parallelism_threads(2)
    run_graph(build)
    """
    expected = [("waiting", 1), ("working", 1)], False
    with job(2, source) as launcher:
        hear(launcher, 2)
        assert eventually(lambda: status_of(launcher) == expected)
        time.sleep(2)
        assert status_of(launcher) == expected
        (tmp_path / "go").touch()
        assert launcher.wait(60) == 0
