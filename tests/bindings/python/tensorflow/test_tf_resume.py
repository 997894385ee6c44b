"""--resume-dir with a TensorFlowState."""

from elastic_job import environment_in, told
from launcher_harness import HANG_GUARD, run
from own_job import python

SOURCE = """
    import tensorflow as tf
    import horovod.tensorflow as hvd
    from elastic_job import tell

    hvd.init()
    weights = tf.Variable(tf.ones(int(os.environ["WIDTH"])), name="weights")

    @hvd.elastic.run
    def train(state):
        weights.assign_add(tf.range(tf.size(weights), dtype=tf.float32))
        state.runs += 1
        state.commit()

    state = hvd.elastic.TensorFlowState([weights], runs=0)
    train(state)
    tell((state.runs, weights.numpy().tolist()))
"""


def test_the_variables_resume_and_those_of_another_shape_are_refused(tmp_path):
    def job(width):
        (tmp_path / "run-0/finished").unlink(missing_ok=True)
        words = "-np=1", f"--resume-dir={tmp_path}", f"WIDTH={width}", *python(SOURCE)
        return run(*words, env=environment_in(tmp_path), timeout=4 * HANG_GUARD)

    assert told(job(3)) == [(1, [1, 2, 3])]
    assert b"another model, where 'weights:0' has the shape (3,) in place of (2,)" in job(2).stderr
    assert told(job(3)) == [(2, [1, 3, 5])]
