"""The methods that PyTorch calls on a backend. Each starts an operation on the communicator."""

# ruff: noqa: D102

from __future__ import annotations

from typing import Any, Callable, List, NoReturn, Sequence, TypeVar

from torch import Tensor
from torch._C import _distributed_c10d

from horovod import _native
from horovod.torch.collectives.call import Call
from horovod.torch.distributed import NAME, collectives
from horovod.torch.distributed.collectives import check_parts
from horovod.torch.distributed.communicator import Communicator
from horovod.torch.distributed.work import Work

_Item = TypeVar("_Item")
_Tensors = List[Tensor]


class Backend(_distributed_c10d.Backend):
    """`opts` are PyTorch's options for each operation. Ranks are those of the group."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm.rank, comm.size)
        self._comm = comm

    def getBackendName(self) -> str:  # noqa: N802
        return NAME

    def shutdown(self) -> None:
        self._comm.close()

    def abort(self) -> None:
        self._comm.close()

    def allreduce(self, tensors: _Tensors, opts: Any) -> Work:
        _only(tensors)
        return self.allreduce_coalesced(tensors, opts)

    def allreduce_sparse(self, tensors: _Tensors, opts: Any) -> Work:
        return self.allreduce(tensors, opts)

    def allreduce_coalesced(self, tensors: _Tensors, opts: Any) -> Work:
        return self._start(tensors, [], collectives.allreduce, tensors, opts.reduceOp)

    def reduce(self, tensors: _Tensors, opts: Any) -> Work:
        collectives.job_rank(self._comm, opts.rootRank)
        arguments = _only(tensors), opts.reduceOp, opts.rootRank
        return self._start(tensors, [], collectives.reduce, *arguments)

    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        arguments = _only(outputs), _only(inputs), opts.reduceOp
        return self._start(outputs, inputs[0], collectives.reduce_scatter_list, *arguments)

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> Work:
        arguments = outputs, inputs, opts.reduceOp
        return self._start(outputs, inputs, collectives.reduce_scatter, *arguments)

    def broadcast(self, tensors: _Tensors, opts: Any) -> Work:
        return self._start(tensors, [], collectives.broadcast, _only(tensors), opts.rootRank)

    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        return self._start(_only(outputs), inputs, collectives.allgather_lists, outputs, inputs)

    def allgather_coalesced(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        if any(len(of_a_rank) != len(inputs) for of_a_rank in outputs):
            raise ValueError("all_gather_coalesced needs an output for each input, for each rank")
        everything = [each for of_a_rank in outputs for each in of_a_rank]
        by_input = list(zip(*outputs))
        return self._start(everything, inputs, collectives.allgather_lists, by_input, inputs)

    def all_gather_single(self, output: Tensor, part: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [part], opts)

    def all_gather_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work:
        return self._start(outputs, inputs, collectives.allgather, outputs, inputs)

    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        own = _only(inputs)
        parts = self._at_root(outputs, own, opts)
        return self._exchange("gather", parts, collectives.only_at(self._comm, opts.rootRank, own))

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
        return self._start(outputs, parts, collectives.exchange, "scatter", targets, parts)

    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work:
        return self._exchange("all_to_all", outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, source: Tensor, rows_in: list[int], rows_out: list[int], opts: Any
    ) -> Work:
        name = "all_to_all_single"
        targets = collectives.split_rows(self._comm, name, output, rows_in)
        parts = collectives.split_rows(self._comm, name, source, rows_out)
        return self._start([output], [source], collectives.exchange, name, targets, parts)

    def barrier(self, opts: Any) -> Work:
        if not opts.asyncOp:
            self._comm.complete()
        return self._start([], [], _barrier)

    def monitored_barrier(self, opts: Any, _wait_all_ranks: bool) -> None:
        self._comm.start(lambda: _barrier(self._comm), []).wait(opts.timeout)

    def send(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        comm, tensor = self._comm, _only(tensors)
        return comm.start_message(collectives.send(comm, tensor, peer), tensor, tag)

    def recv(self, tensors: _Tensors, peer: int, tag: int) -> Work:
        comm, tensor = self._comm, _only(tensors)
        work = comm.start_message(collectives.receive(comm, tensor, peer), tensor, tag)
        work.source = peer
        return work

    def recv_anysource(self, tensors: _Tensors, tag: int) -> Work:
        if self._comm.size != 2:
            _refuse("recv from any source in a group of more than two; pass src")
        return self.recv(tensors, 1 - self._comm.rank, tag)

    def _start(
        self,
        outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        prepare: Callable[..., Call],
        *arguments: Any,
    ) -> Work:
        comm = self._comm
        return comm.start(lambda: prepare(comm, *arguments), outputs, inputs)

    def _exchange(self, name: str, outputs: _Tensors, inputs: _Tensors) -> Work:
        return self._start(outputs, inputs, collectives.exchange, name, outputs, inputs)

    def _at_root(self, lists: list[_Tensors], like: Tensor, opts: Any) -> _Tensors:
        is_root = self._comm.rank == opts.rootRank
        return _only(lists) if is_root else [like.new_empty(0)] * self._comm.size


def _barrier(comm: Communicator) -> Call:
    return comm.call(_native.barrier, [], lambda: None)


def _only(items: Sequence[_Item]) -> _Item:
    if len(items) != 1:
        _refuse(f"operations on {len(items)} devices of one process; pass one tensor")
    return items[0]


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"The backend '{NAME}' has no {what}")
