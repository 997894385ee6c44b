"""What TensorFlow's optimizers, schedulers and savers do to our ops."""

import concurrent.futures
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tf_modes import evaluate, new_session, ops_of, v1

import horovod.tensorflow as hvd

GRAPHS = pytest.mark.parametrize("mode", ["function", "session"])
# Made by Horovod 0.28.1 on TensorFlow 2.15, with one node of each type.
HOROVOD_GRAPH = Path(__file__).with_name("horovod_0_28_1.meta")


def function(build):
    return tf.function(build, autograph=False)


@GRAPHS
def test_more_ops_than_threads_wait_at_once_in_any_order(on_two_ranks, mode):
    """Rank 0 can start each only after the next has ended. Rank 1 starts all at once."""

    def build():
        results = {}
        for index in range(32) if hvd.rank() else reversed(range(32)):
            with tf.control_dependencies([] if hvd.rank() else list(results.values())):
                results[index] = hvd.allreduce(tf.constant(index), op=hvd.Sum, name=f"term{index}")
        return results

    assert evaluate(mode, build) == {index: 2 * index for index in range(32)}


@GRAPHS
def test_an_op_that_waits_holds_up_none_that_ends_later(on_two_ranks, mode):
    def build():
        if hvd.rank() == 0:
            last = hvd.allreduce(tf.constant(1), op=hvd.Sum, name="last")
        first = hvd.allreduce(tf.constant(1), op=hvd.Sum, name="first")
        second = hvd.allreduce(first, op=hvd.Sum, name="second")
        if hvd.rank() == 1:
            last = hvd.allreduce(second, op=hvd.Sum, name="last")
        return last, second

    assert evaluate(mode, build) == (5, 4)


def test_an_op_on_a_constant_is_not_folded(on_two_ranks):
    changing = tf.Variable(0.0)
    step = function(lambda: hvd.allreduce(changing if hvd.rank() else tf.constant(2.0), name="x"))
    for value in range(4):
        changing.assign(value)
        assert step() == (value + 2) / 2


@GRAPHS
def test_ops_with_the_same_input_on_one_rank_are_not_merged(on_two_ranks, mode):
    def build():
        one = tf.constant(1)
        other = one + 10 if hvd.rank() else one
        return hvd.allreduce(one, op=hvd.Sum, name="a"), hvd.allreduce(other, op=hvd.Sum, name="b")

    assert evaluate(mode, build) == (2, 12)


@pytest.mark.parametrize("where", ["top", "call", "branch", "loop"])
def test_an_op_whose_result_one_rank_ignores_is_not_pruned(on_two_ranks, where):
    def reduce():
        total = hvd.allreduce(tf.constant(hvd.rank() + 1), op=hvd.Sum)
        return total if hvd.rank() else tf.constant(-1)

    def body(count, _):
        return count + 1, reduce()

    def build():
        if where == "branch":
            return tf.cond(hvd.size_op() > 0, reduce, lambda: 0)
        if where == "loop":
            return tf.while_loop(lambda count, _: count < 3, body, (0, 0))[1]
        return reduce() if where == "top" else function(reduce)()

    assert evaluate("function", build) == [-1, 3][hvd.rank()]


@pytest.mark.parametrize("is_v2", [True, False])
def test_iterations_of_nested_loops_that_overlap_are_kept_apart(on_two_ranks, is_v2):
    def loop(count, body):
        def step(index, total):
            return index + 1, total + body(index)

        return tf.while_loop(lambda index, _: index < count, step, (0, 0), parallel_iterations=8)[1]

    def term(outer, inner):
        number = 10 * outer + inner
        ours, theirs = tf.unstack(hvd.allgather([number], name="numbers"), 2)
        return tf.cast(tf.equal(ours, theirs), tf.int32)

    def build():
        return loop(10, lambda outer: loop(10, lambda inner: term(outer, inner)))

    if not is_v2:
        v1.disable_control_flow_v2()
    try:
        assert evaluate("function" if is_v2 else "session", build) == 100
    finally:
        v1.enable_control_flow_v2()


def test_a_branch_that_only_one_rank_has_renames_nothing(on_two_ranks):
    noted = tf.Variable(0)

    def note(name):
        tf.cond(noted >= 0, lambda: noted.assign_add(1), lambda: noted.assign(0), name=name)

    def build():
        if hvd.rank() == 0:
            note("before")
        total = tf.cond(
            noted >= 0, lambda: hvd.allreduce(tf.constant(1), op=hvd.Sum), lambda: 0, name="both"
        )
        if hvd.rank() == 0:
            note("later")
        return total

    assert evaluate("function", build) == 2


def test_join_in_a_function_comes_between_the_ops_around_it(on_two_ranks):
    def build():
        slow = tf.reduce_sum(tf.random.uniform([1 << 20], 1, 1))
        before = hvd.allreduce(slow, op=hvd.Sum, name="before") if hvd.rank() else slow
        return before, hvd.join(), hvd.allgather([hvd.rank()], name="after")

    before, last, after = evaluate("function", build)
    assert (before, last, after.tolist()) == (1 << 20, 1, [0, 1])


def test_threads_run_graphs_side_by_side(on_two_ranks):
    def count_up(name):
        step = function(lambda value: hvd.allreduce(value + 1, name=name))
        value = tf.constant(0)
        for _ in range(200):
            value = step(value)
        return int(value)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_up, "abcd")) == [200] * 4


@pytest.mark.skipif(hvd.library.HAS_CUSTOM_CALLS, reason="It is about TensorFlow before 2.13")
def test_an_old_version_refuses_to_compile_an_allreduce(on_two_ranks):
    with pytest.raises(NotImplementedError, match="use jit_compile=False"):
        evaluate("xla", lambda: hvd.allreduce(tf.ones(1)))


def test_one_inter_op_thread_serves_ops_that_wait_in_any_order(on_two_ranks):
    """Whichever op rank 1 starts first, one of rank 0's two orders needs the other before it."""
    config = v1.ConfigProto(inter_op_parallelism_threads=1, use_per_session_threads=True)
    for order in ("ab", "ba"):
        with tf.Graph().as_default(), v1.Session(config=config) as session:
            totals = {}
            for name in "ab" if hvd.rank() else order:
                with tf.control_dependencies([] if hvd.rank() else list(totals.values())):
                    totals[name] = hvd.allreduce(tf.constant(ord(name)), op=hvd.Sum, name=name)
            assert session.run(totals) == {"a": 194, "b": 196}


def test_nodes_are_named_by_their_kind_and_inputs(on_two_ranks):
    with tf.Graph().as_default() as graph:
        with tf.name_scope("layer"):
            first, last = tf.ones(2, name="first"), tf.ones(2, name="last")
            hvd.allreduce(first)
        hvd.broadcast(first, 0)
        hvd.broadcast(first, 0)
        hvd.grouped_allgather([first, first, last])
        hvd.alltoall(first, name="my tensor:0")
    assert [node.name for node in ops_of(graph)] == [
        "layer/HorovodAllreduce_layer_first_0",
        "HorovodBroadcast_layer_first_0",
        "HorovodBroadcast_layer_first_0_1",
        "HorovodGroupedAllgather_layer_first_0_layer_last_0",
        "my_tensor_0",
    ]


def test_nodes_carry_horovods_attributes(on_two_ranks):
    with tf.Graph().as_default():
        (total,) = hvd.grouped_allreduce([tf.ones(1)], op=hvd.Max, prescale_factor=0.5)
        shared = hvd.broadcast(total, 1, ignore_name_scope=True)
    assert {key: total.op.get_attr(key) for key in total.op.node_def.attr} == {
        "T": tf.float32,
        "reduce_op": 4,
        "prescale_factor": 0.5,
        "postscale_factor": 1,
        "num_tensors": 1,
        "process_set_id": 0,
        "ignore_name_scope": False,
    }
    assert [shared.op.get_attr(key) for key in ("root_rank", "ignore_name_scope")] == [1, True]


@GRAPHS
def test_ignore_name_scope_matches_by_the_last_part(on_two_ranks, mode):
    def build():
        with tf.name_scope(f"only_on_rank{hvd.rank()}"):
            options = {"name": "shared", "ignore_name_scope": True}
            return hvd.allreduce(tf.constant(1), op=hvd.Sum, **options)

    assert evaluate(mode, build) == 2


def test_eager_calls_match_by_order_whatever_their_names(on_two_ranks):
    name = f"rank{hvd.rank()}"
    assert hvd.allreduce(tf.constant(1), op=hvd.Sum, name=name) == 2
    assert hvd.grouped_allreduce([tf.constant(2)], op=hvd.Sum, name=name) == [4]


def test_a_captured_tensor_gives_no_name_that_depends_on_the_process(on_two_ranks):
    for _ in range(hvd.rank() + 1):
        captured = tf.ones(1000)

    def build():
        return [
            hvd.allreduce(captured),
            hvd.allgather(captured),
            *hvd.grouped_allreduce([captured]),
        ]

    assert [each.sum() for each in evaluate("function", build)] == [1000, 2000, 1000]


def test_a_saved_model_holds_real_ops_and_runs_them(on_two_ranks, tmp_path):
    model = tf.Module()
    model.total = tf.function(
        lambda value: hvd.allreduce(value, op=hvd.Sum), [tf.TensorSpec([None])], autograph=False
    )
    graph = model.total.get_concrete_function().graph
    assert [node.op for node in ops_of(graph)] == ["HorovodAllreduce"]
    assert not any("PyFunc" in op.type for op in graph.get_operations())
    tf.saved_model.save(model, str(tmp_path / str(hvd.rank())))
    loaded = tf.saved_model.load(str(tmp_path / str(hvd.rank())))
    assert loaded.total([1.0, hvd.rank()]).numpy().tolist() == [2, 1]


def test_a_graph_that_horovod_saved_loads_and_runs(on_two_ranks):
    rank = hvd.rank()
    expected = {
        "allreduce": [1.5, 5],
        "grouped_allreduce": [12, 40],
        "allgather": [1, 0, 2, 10],
        "grouped_allgather": [1, 0, 2, 10],
        "broadcast": [2, 10],
        "broadcast_reference": [2, 10],
        "broadcast_resource": [2, 10],
        "alltoall": [[1, 2], [0, 10]][rank],
        "reducescatter": [[1.5], [5]][rank],
        "grouped_reducescatter": [[3], [10]][rank],
        "layout": [2, rank, 2, rank, 1],
        "join": 0,
    }
    with new_session() as session:
        v1.train.import_meta_graph(str(HOROVOD_GRAPH))
        assert len({node.op for node in ops_of(session.graph)}) == 16
        feed = {"own:0": [1.0 + rank, 10.0 * rank]}
        session.run(v1.global_variables_initializer(), feed)
        names = [
            op.name for op in session.graph.get_operations() if re.fullmatch(r"result_\w+", op.name)
        ]
        results = {}
        for name in names:
            if "broadcast_re" in name and not hvd.library.REACHES_VARIABLES:
                with pytest.raises(tf.errors.UnimplementedError, match="cannot write to variables"):
                    session.run(f"{name}:0")
                del expected[name[7:]]
            else:
                results[name[7:]] = np.asarray(session.run(f"{name}:0", feed)).tolist()
    assert results == expected
