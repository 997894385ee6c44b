"""Passes a tensor from one rank to another. No other rank takes part, and autograd does not."""

from __future__ import annotations

from torch import Tensor

from horovod import _native
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch.buffers import dense, describe, write_back
from horovod.torch.collectives.call import Call


def send(
    tensor: Tensor, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> None:
    """Send a tensor, which may be changed again when this returns.

    It does not wait for the `recv`, unless the receiver holds 1 GiB from this rank already.

    Args:
        tensor: Has the shape and type that the receiver expects.
        dst: The receiver's rank in the job.
        name: Matches it with the `recv` of that name. Equal names, or none, match by their order.
        process_set: Holds both ranks, and keeps its messages apart from those of other sets.

    Raises:
        HorovodInternalError: The receiver is known to have left, or the job has failed.
    """
    _send(tensor, dst, name, process_set).run()


def send_async(
    tensor: Tensor, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `send` and return its handle. Leave `tensor` unchanged until `synchronize`."""
    return _send(tensor, dst, name, process_set).start()


def recv(
    tensor: Tensor, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    """Overwrite `tensor` with what the rank `src` has sent, and return it. See `send`.

    Raises:
        HorovodInternalError: The shape or type differs, or `src` has left without sending it.
    """
    _receive(tensor, src, name, process_set).run()
    return tensor


def recv_async(
    tensor: Tensor, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `recv` and return its handle. Leave `tensor` alone until `synchronize`."""
    return _receive(tensor, src, name, process_set).start()


def _send(tensor: Tensor, peer: int, name: str | None, process_set: ProcessSet) -> Call:
    source = dense(tensor)
    buffers = [describe(source, source)]
    return Call(_native.send, buffers, lambda: None, "message", name, process_set, (peer,))


def _receive(tensor: Tensor, peer: int, name: str | None, process_set: ProcessSet) -> Call:
    room = dense(tensor)
    return Call(
        _native.recv,
        [describe(room, room)],
        lambda: write_back(tensor, room),
        "message",
        name,
        process_set,
        (peer,),
    )
