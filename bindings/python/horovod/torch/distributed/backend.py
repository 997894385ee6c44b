"""The methods that PyTorch calls on a backend. Each starts an operation on the communicator."""

# ruff: noqa: D102

from __future__ import annotations

from datetime import timedelta
from typing import Any, Callable, List, Sequence, TypeVar

from torch import Tensor
from torch._C import _distributed_c10d

from horovod.torch.collectives.call import Call
from horovod.torch.distributed import NAME, collectives
from horovod.torch.distributed.collectives import check_parts
from horovod.torch.distributed.communicator import Communicator
from horovod.torch.distributed.timeouts import Timeout
from horovod.torch.distributed.work import CoalescedWork, Work

_Item = TypeVar("_Item")
_Tensors = List[Tensor]


class Operations:
    """`opts` are PyTorch's options for each operation. Ranks are those of the group."""

    _comm: Communicator

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def shutdown(self) -> None:
        self._comm.close()

    def abort(self) -> None:
        self._comm.close()

    def set_timeout(self, timeout: timedelta) -> None:
        self._comm.timeout = timeout

    def _get_sequence_number_for_group(self) -> int:
        return self._comm.collective_count

    def start_coalescing(self) -> None:
        self._comm.coalesced = []

    def end_coalescing(self) -> CoalescedWork:
        parts, self._comm.coalesced = self._comm.coalesced or [], None
        return CoalescedWork(parts)

    def allreduce(self, tensors: _Tensors, opts: Any) -> Work:
        _only(tensors)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_sparse(self, tensors: _Tensors, opts: Any) -> Work:
        return self.allreduce(tensors, opts)

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any) -> Work:
        arguments = tensors, opts.reduceOp
        return self._start("all_reduce", opts, tensors, [], collectives.allreduce, *arguments)

    def reduce(self, tensors: _Tensors, opts: Any) -> Work:
        collectives.job_rank(self._comm, opts.rootRank)
        arguments = _only(tensors), opts.reduceOp, opts.rootRank
        return self._start("reduce", opts, tensors, [], collectives.reduce, *arguments)

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        how = collectives.reduce_scatter_list, _only(outputs), _only(inputs), opts.reduceOp
        return self._start("reduce_scatter", opts, outputs, inputs[0], *how)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> Work:
        how = collectives.reduce_scatter, outputs, inputs, opts.reduceOp
        return self._start("reduce_scatter", opts, outputs, inputs, *how)

    def broadcast(self, tensors: _Tensors, opts: Any) -> Work:
        arguments = _only(tensors), opts.rootRank
        return self._start("broadcast", opts, tensors, [], collectives.broadcast, *arguments)

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        how = collectives.allgather_lists, outputs, inputs
        return self._start("all_gather", opts, _only(outputs), inputs, *how)

    def allgather_coalesced(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        if any(len(of_a_rank) != len(inputs) for of_a_rank in outputs):
            raise ValueError("all_gather_coalesced needs an output for each input, for each rank")
        everything = [each for of_a_rank in outputs for each in of_a_rank]
        how = collectives.allgather_lists, list(zip(*outputs)), inputs
        return self._start("all_gather", opts, everything, inputs, *how)

    def all_gather_single(self, output: Tensor, part: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [part], opts)

    def all_gather_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work:
        how = collectives.allgather, outputs, inputs
        return self._start("all_gather", opts, outputs, inputs, *how)

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        own = _only(inputs)
        parts = self._at_root(outputs, own, opts)
        sources = collectives.only_at(self._comm, opts.rootRank, own)
        how = collectives.exchange, "gather", parts, sources
        return self._start("gather", opts, parts, sources, *how)

    def gather_single(self, output: Tensor, part: Tensor, opts: Any) -> Work:
        comm = self._comm
        if comm.rank != opts.rootRank:
            return self.gather([], [part], opts)
        check_parts("gather", [output], [part], comm.size)
        return self.gather([list(output.detach().view(comm.size, part.numel()))], [part], opts)

    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        own = _only(outputs)
        targets = collectives.only_at(self._comm, opts.rootRank, own)
        parts = self._at_root(inputs, own, opts)
        how = collectives.exchange, "scatter", targets, parts
        return self._start("scatter", opts, outputs, parts, *how)

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work:
        how = collectives.exchange, "all_to_all", outputs, inputs
        return self._start("all_to_all", opts, outputs, inputs, *how)

    def all_to_all_single(
        self, output: Tensor, source: Tensor, rows_in: list[int], rows_out: list[int], opts: Any
    ) -> Work:
        name = "all_to_all_single"
        targets = collectives.split_rows(self._comm, name, output, rows_in)
        parts = collectives.split_rows(self._comm, name, source, rows_out)
        how = collectives.exchange, name, targets, parts
        return self._start(name, opts, [output], [source], *how)

    def barrier(self, opts: Any) -> Work:
        return self._start("barrier", opts, [], [], collectives.barrier)

    def monitored_barrier(self, opts: Any, _wait_all_ranks: bool) -> None:
        self._start("monitored_barrier", opts, [], [], collectives.barrier).wait()

    def send(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        call = collectives.send(self._comm, _only(tensors), peer)
        return self._start_message("send", call, tensors[0], tag, [self._comm.ranks[peer]])

    def recv(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        call = collectives.receive(self._comm, _only(tensors), peer)
        return self._start_message("recv", call, tensors[0], tag, [self._comm.ranks[peer]])

    def recv_anysource(self, tensors: _Tensors, tag: int) -> Work:
        comm = self._comm
        others = comm.ranks[: comm.rank] + comm.ranks[comm.rank + 1 :]
        call = collectives.receive(comm, _only(tensors), None)
        return self._start_message("recv from any source", call, tensors[0], tag, others)

    def _start(
        self,
        name: str,
        opts: Any,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        prepare: Callable[..., Call],
        *arguments: Any,
    ) -> Work:
        comm = self._comm
        seconds = opts.timeout.total_seconds()  # It is negative unless the caller has set it.
        timeout = Timeout(
            name,
            comm.timeout.total_seconds() if seconds < 0 else seconds,
            has_tensors=bool(outputs or inputs),
        )
        return comm.start(timeout, lambda: prepare(comm, *arguments), outputs, inputs)

    def _start_message(
        self, name: str, call: Call, tensor: Tensor, tag: int, peers: Sequence[int]
    ) -> Work:
        timeout = Timeout(name, self._comm.timeout.total_seconds(), peers)
        return self._comm.start_message(timeout, call, tensor, tag)

    def _at_root(self, lists: list[_Tensors], like: Tensor, opts: Any) -> _Tensors:
        is_root = self._comm.rank == opts.rootRank
        return _only(lists) if is_root else [like.new_empty(0)] * self._comm.size


class Backend(Operations, _distributed_c10d.Backend):
    """The backend of one group, from PyTorch 2.16 on."""

    def __init__(self, comm: Communicator) -> None:
        _distributed_c10d.Backend.__init__(self, comm.rank, comm.size)
        self._comm = comm


def _only(items: Sequence[_Item]) -> _Item:
    if len(items) != 1:
        raise NotImplementedError(
            f"The backend '{NAME}' has no operations on {len(items)} devices of one process; "
            "pass one tensor"
        )
    return items[0]
