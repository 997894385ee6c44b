"""Operations with checked results, and without PyTorch, which takes seconds to import."""

from __future__ import annotations

from array import array

from fault_injection.journal import note
from horovod import _native
from horovod.common.layout import rank, size
from horovod.common.objects import as_buffer
from horovod.common.reduce_ops import Sum


def sum_at(address: int, count: int, name: str) -> None:
    """Sum int64 values in place."""
    buffer = (None, address, address, (count,), _native.DTYPES["int64"])
    _native.allreduce((buffer,), None, "allreduce", name, 0, Sum, 1, 1)


def total(value: int, name: str, count: int = 1) -> int:
    values = array("q", [value]) * count
    sum_at(*values.buffer_info(), name)
    expect(values.tobytes() == values[:1].tobytes() * count, f"the elements of {name} differ")
    return values[0]


def checked_sum(step: int, count: int, name: str = "gradients") -> None:
    found = total(step + rank(), name, count)
    expect(found == sum(range(step, step + size())), f"step {step} gave {found}")


def pass_round_the_ring(step: int, count: int) -> None:
    after, before = (rank() + 1) % size(), (rank() - 1) % size()
    values = array("q", [step + rank()]) * count
    _native.send((as_buffer(values),), None, "message", "baton", 0, after)
    _native.recv((as_buffer(values),), None, "message", "baton", 0, before)
    expect(values == array("q", [step + before]) * count, f"step {step} brought {values[0]}")


def pass_on(sender: int, receiver: int) -> None:
    values = array("q", [7 if rank() == sender else 0]) * 1000
    if rank() == sender:
        _native.send((as_buffer(values),), None, "message", "word", 0, receiver)
    else:
        _native.recv((as_buffer(values),), None, "message", "word", 0, sender)
    expect(set(values) == {7}, "the message is wrong")


def checked_broadcast(root: int, count: int) -> None:
    values = array("q", [rank()]) * count
    _native.broadcast((as_buffer(values),), None, "broadcast", "weights", 0, root)
    expect(set(values) == {root}, "the broadcast is wrong")


def expect(condition: bool, complaint: str) -> None:
    if not condition:
        note("wrong result", complaint=complaint)
        raise AssertionError(complaint)
