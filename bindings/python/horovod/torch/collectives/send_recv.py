"""Send and recv: passes a tensor from one rank to another. They are not differentiable."""

from __future__ import annotations

from torch import Tensor

from horovod import _native
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.torch.buffers import dense, describe, write_back
from horovod.torch.collectives.call import Call


def send(
    tensor: Tensor, dst: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> None:
    """Send a tensor to another rank. The tensor may be modified once this returns.

    It does not wait for the matching `recv`, unless the receiver has already buffered 1 GiB from
    this rank.

    Args:
        tensor: Must have the shape and type that the receiver expects.
        dst: The receiver's rank in the job.
        name: Matches the `recv` of the same name. Equal names, or none, match by their order.
        process_set: A set with both ranks. Messages of different sets never match.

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
    """Receive a tensor from another rank into `tensor`, and return `tensor`.

    Args:
        tensor: Must have the shape and type of the tensor that was sent.
        src: The sender's rank in the job.
        name: Matches the `send` of the same name. Equal names, or none, match by their order.
        process_set: A set with both ranks. Messages of different sets never match.

    Raises:
        HorovodInternalError: The shape or type differs, or `src` has left without sending it.
    """
    _receive(tensor, src, name, process_set).run()
    return tensor


def recv_async(
    tensor: Tensor, src: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> int:
    """Start a `recv` and return its handle. Do not use `tensor` until `synchronize`."""
    return _receive(tensor, src, name, process_set).start()


def _send(tensor: Tensor, peer: int, name: str | None, process_set: ProcessSet) -> Call:
    source = dense(tensor)
    buffers = [describe(source, source)]
    return Call(_native.send, buffers, lambda: None, "message", name, process_set, (peer,))


def _receive(tensor: Tensor, peer: int, name: str | None, process_set: ProcessSet) -> Call:
    target = dense(tensor)
    return Call(
        _native.recv,
        [describe(target, target)],
        lambda: write_back(tensor, target),
        "message",
        name,
        process_set,
        (peer,),
    )
