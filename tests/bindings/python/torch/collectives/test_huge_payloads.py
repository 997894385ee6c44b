"""More elements and bytes than an int32 counts. The full sizes need about 13 GB of memory."""

import pytest
import torch

import horovod.torch as hvd

pytestmark = pytest.mark.parametrize(
    "count", [2**23 + 16, pytest.param(2**31 + 16, marks=pytest.mark.slow)]
)


@pytest.fixture
def on_two_ranks(shared_job, backend):
    return shared_job((2,), backend)


def mark(tensor, value):
    """At both ends, and on both sides of where an int32 wraps at the full size."""
    tensor.zero_()[[0, -17, -16, -1]] = torch.arange(1, 5, dtype=torch.uint8) * value
    return tensor


def assert_marked(tensor, value):
    assert tensor[[0, -17, -16, -1]].tolist() == [value, 2 * value, 3 * value, 4 * value]
    assert not any(part.max() for part in tensor[1:-17].split(2**28))


@pytest.mark.usefixtures("on_two_ranks")
def test_every_element_arrives(count):
    tensor, own = torch.empty(count, dtype=torch.uint8), hvd.rank() + 1
    assert_marked(hvd.broadcast_(mark(tensor, own), 1), 2)
    assert_marked(hvd.allreduce_(mark(tensor, own), op=hvd.Sum), 3)

    share = hvd.reducescatter(mark(tensor, own), op=hvd.Sum)
    assert len(share) == count // 2
    assert_marked(hvd.allgather(share), 3)
    del share

    if hvd.rank() == 0:
        hvd.send(tensor, 1)
        assert hvd.alltoall(tensor, [0, count])[1].tolist() == [0, 0]
    else:
        assert_marked(hvd.recv(tensor, 0), 1)
        output, received = hvd.alltoall(tensor, [0, 0])
        assert_marked(output, 1)
        assert received.tolist() == [count, 0]


@pytest.mark.usefixtures("on_two_ranks")
def test_every_byte_of_an_object_arrives(count):
    def make():
        return b"<".ljust(count - 1, b"-") + b">" if hvd.rank() == 1 else None

    def describe(data):
        return len(data), data[:2], data[-2:], data.count(b"-")

    expected = count, b"<-", b"->", count - 2
    assert describe(hvd.broadcast_object(make(), 1)) == expected
    assert describe(hvd.allgather_object(make())[1]) == expected
