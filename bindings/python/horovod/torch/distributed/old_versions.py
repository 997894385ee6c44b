"""The backend on PyTorch 2.6 to 2.15, where Python can implement a group but not its backend.

These releases no longer change, so this module may rely on how they are built.
"""

# ruff: noqa: D102, N802

from __future__ import annotations

import contextlib
import ctypes
import functools
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import Tensor

from horovod.torch.distributed import NAME
from horovod.torch.distributed.backend import Operations
from horovod.torch.distributed.communicator import Communicator
from horovod.torch.distributed.work import Work

_ProcessGroup: Any = dist.ProcessGroup  # Its annotations describe a later release.
_SUM = dist.ReduceOp(dist.ReduceOp.SUM)
_NO_TIMEOUT = timedelta(milliseconds=-1)
_held_by_cpp: list[OldWork] = []


class OldWork(Work):
    """Stays alive while C++ code such as DDP's holds it, which would otherwise wait for ever."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for work in _held_by_cpp[:]:
            if not work._is_held_by_cpp():
                with contextlib.suppress(ValueError):  # Another thread has just removed it.
                    _held_by_cpp.remove(work)

    # These two take globals as defaults, since those may be gone when Python exits.
    def __del__(self, held: list[OldWork] = _held_by_cpp) -> None:
        if self._is_held_by_cpp():
            held.append(self)

    def _is_held_by_cpp(self, ctypes: Any = ctypes) -> bool:
        # pybind11 keeps the C++ object's address right after Python's header. That object has its
        # reference count right after its virtual table, and one reference is this Python object's.
        native = ctypes.c_void_p.from_address(id(self) + object.__basicsize__).value
        count = ctypes.c_uint32.from_address(native + ctypes.sizeof(ctypes.c_void_p))
        return bool(count.value > 1)

    _source_rank = Work.source_rank


def _with_overloads(method: Callable[..., Work], count: int) -> Callable[..., Work]:
    """Accept the short forms of ProcessGroup's methods, such as `broadcast(tensor, root=0)`.

    `count` arguments come before the options. If one is a tensor, each lacks its outer list.
    """
    takes_lists = not method.__name__.endswith(("_single", "_coalesced"))

    @functools.wraps(method)
    def call(self: OldGroup, *arguments: Any, **named: Any) -> Work:
        tensors = arguments[:count]
        if takes_lists and any(isinstance(each, Tensor) for each in tensors):
            tensors = tuple([each] for each in tensors)
        options = SimpleNamespace(rootRank=0, reduceOp=_SUM, timeout=_NO_TIMEOUT)
        for each in (*arguments[count:], *named.values()):
            if isinstance(each, int):
                options.rootRank = each
            elif isinstance(each, dist.ReduceOp.RedOpType):
                options.reduceOp = dist.ReduceOp(each)
            elif isinstance(each, dist.ReduceOp):
                options.reduceOp = each
            elif isinstance(each, timedelta):
                options.timeout = each
            elif each is not None:
                options = each
        return method(self, *tensors, options)

    return call


class OldGroup(Operations, _ProcessGroup):  # type: ignore[misc]
    """A group that is its own backend, for every device."""

    supports_splitting = supports_coalescing = False
    _device_types = [torch.device("cpu"), torch.device("cuda")]  # noqa: RUF012

    def __init__(self, store: Any, comm: Communicator) -> None:
        # The constructor that takes a store cannot make a Python subclass in every release.
        _ProcessGroup.__init__(self, comm.rank, comm.size)
        self._comm, self._store = comm, store
        self._name = self._description = ""
        self._set_default_backend(self.BackendType.CUSTOM)
        # PyTorch 2.15 would attach its flight recorder, which needs a backend in C++.
        exempt: set[str] = getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set())
        exempt.add(NAME)

    # The base class would keep these in its backends.
    def getRank(self) -> int:
        return self._comm.rank

    def getSize(self) -> int:
        return self._comm.size

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, _device: object) -> OldGroup:
        return self

    def _get_backend_name(self) -> str:
        return NAME

    def _start_coalescing(self, _device: object) -> None:
        self.start_coalescing()

    def _end_coalescing(self, _device: object) -> dist.Work:
        return self.end_coalescing()

    def monitored_barrier(self, timeout: timedelta, wait_all_ranks: bool = False) -> None:
        """Take the arguments of a group, not those of a backend."""
        super().monitored_barrier(SimpleNamespace(timeout=timeout), wait_all_ranks)

    allreduce = _with_overloads(Operations.allreduce, 1)
    allreduce_coalesced = _with_overloads(Operations.allreduce_coalesced, 1)
    reduce = _with_overloads(Operations.reduce, 1)
    broadcast = _with_overloads(Operations.broadcast, 1)
    allgather = _with_overloads(Operations.allgather, 2)
    allgather_coalesced = _with_overloads(Operations.allgather_coalesced, 2)
    gather = _with_overloads(Operations.gather, 2)
    scatter = _with_overloads(Operations.scatter, 2)
    reduce_scatter = _with_overloads(Operations.reduce_scatter, 2)
    alltoall = _with_overloads(Operations.alltoall, 2)
    barrier = _with_overloads(Operations.barrier, 0)
    # The second name of each is the one before PyTorch 2.13.
    all_gather_single = _allgather_base = _with_overloads(Operations.all_gather_single, 2)
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _with_overloads(
        Operations.all_gather_single_coalesced, 2
    )
    reduce_scatter_single = _reduce_scatter_base = _with_overloads(
        Operations.reduce_scatter_single, 2
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _with_overloads(
        Operations.reduce_scatter_single_coalesced, 2
    )
    all_to_all_single = alltoall_base = _with_overloads(Operations.all_to_all_single, 4)
