"""send and recv, in both their forms."""

import pytest
import torch
from registered_sets import registered
from sample_tensors import DTYPES, LAYOUTS, assert_same, sample

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_layout")


def neighbours():
    return (hvd.rank() - 1) % hvd.size(), (hvd.rank() + 1) % hvd.size()


def check_ring(input_of):
    previous, following = neighbours()
    room = input_of(hvd.rank())
    assert hvd.send(room, following) is None
    assert hvd.recv(room, previous) is room
    assert_same(room, input_of(previous))

    room = input_of(hvd.rank())
    received, sent = hvd.recv_async(room, following), hvd.send_async(input_of(hvd.rank()), previous)
    assert hvd.synchronize(received) is room
    assert hvd.synchronize(sent) is None
    assert_same(room, input_of(following))


def test_any_type_shape_and_strides():
    for dtype in DTYPES:
        check_ring(lambda rank, dtype=dtype: sample(rank, (5, 3), dtype))
    for shape in [(), (0,), (3, 0), (2_000_001,)]:
        check_ring(lambda rank, shape=shape: sample(rank, shape))
    for arrange in LAYOUTS.values():
        check_ring(lambda rank, arrange=arrange: arrange(sample(rank, (2, 3, 4, 5))))


def test_a_ring_turns_while_an_allreduce_is_pending():
    def start():
        return hvd.allreduce_async(torch.ones(()), name="pending", op=hvd.Sum)

    handle = start() if hvd.rank() != 0 else None
    check_ring(lambda rank: sample(rank, (4,)))
    assert hvd.synchronize(handle or start()).item() == hvd.size()


def test_messages_match_by_name_and_among_equals_by_order():
    previous, following = neighbours()
    for value, name in enumerate(["a", None, "b", "a", None]):
        hvd.send(torch.tensor(value), following, name)
    names = ["b", None, None, "a", "a"]
    assert [hvd.recv(torch.tensor(9), previous, name).item() for name in names] == [2, 1, 4, 0, 3]


def test_a_rank_sends_to_itself_and_sets_keep_messages_apart():
    with registered([1]) as (alone,):
        if alone.included():
            hvd.send(torch.tensor(1), 1)
            hvd.send(torch.tensor(2), 1, process_set=alone)
            assert hvd.recv(torch.tensor(0), 1, process_set=alone).item() == 2
            assert hvd.recv(torch.tensor(0), 1).item() == 1
            with pytest.raises(ValueError, match="0 is an invalid peer rank"):
                hvd.send(torch.tensor(2), 0, process_set=alone)


def test_a_receive_that_does_not_fit_fails_and_leaves_its_tensor_alone():
    previous, following = neighbours()
    for room, cause in [
        (torch.zeros(3, 2), r"tensor shapes for .*culprit.*\[2, 3\].*\[3, 2\]"),
        (torch.zeros(2, 3).int(), "data types for .*culprit.*float32.*int32"),
    ]:
        hvd.send(torch.ones(2, 3), following, "culprit")
        with pytest.raises(hvd.HorovodInternalError, match="Mismatched .*" + cause):
            hvd.recv(room, previous, "culprit")
        assert not room.any()
    check_ring(lambda rank: sample(rank, (4,)))


@pytest.mark.parametrize("has_sent", [False, True], ids=["silent", "after a message"])
def test_a_receive_from_a_rank_that_has_left_fails(has_sent):
    hvd.barrier()
    hvd.shutdown()
    hvd.init()
    if hvd.rank() == 1 and has_sent:
        hvd.send(torch.tensor(7), 0)
    if hvd.rank() == 0:
        if has_sent:
            assert hvd.recv(torch.tensor(0), 1).item() == 7
        with pytest.raises(hvd.HorovodInternalError, match=r"has been shut down.*rank 1"):
            hvd.recv(torch.tensor(0), 1)
    hvd.shutdown()
    hvd.init()
    check_ring(lambda rank: sample(rank, (4,)))
