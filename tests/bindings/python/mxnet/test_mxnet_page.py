"""The snippet of docs/guides/mxnet.md."""

from doc_snippets import run_on_ranks, snippets

BEFORE = """
import os, mxnet as mx

mx.random.seed(int(os.environ["HOROVOD_RANK"]))
net = mx.gluon.nn.Dense(1, in_units=3)
"""
AFTER = """
with mx.autograd.record():
    loss = net(mx.nd.random.normal(shape=(4, 3))).square()
loss.backward()
trainer.step(4)
first, second = hvd.allgather_object(net.weight.data().asnumpy().tolist())
assert first == second, (first, second)
"""


def test_ranks_that_start_apart_agree_after_a_step(tmp_path):
    run_on_ranks(tmp_path, BEFORE, *snippets("guides/mxnet.md", "python"), AFTER)
