"""Copies nested state, such as a state dict, within a rank or from the root to all ranks.

The structure is pickled. Dense tensors are left out of the pickle, and are sent as tensors.
"""

from __future__ import annotations

import contextlib
import copy
import io
import pickle
from typing import Any, Callable, Hashable, Iterable, Iterator, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from horovod.common.exceptions import HorovodInternalError, PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.objects import allgather_object, broadcast_object
from horovod.common.pickling import Pickler
from horovod.common.waiting import synchronize_all
from horovod.torch.buffers import dense
from horovod.torch.collectives.broadcast import broadcast_async_

Path = Tuple[Any, ...]  # The keys and indices that lead to a value.

_OWN_GPU = object()  # Replaced by the receiver's GPU when it is unpickled.


def children_of(value: object) -> Iterable[tuple[Any, Any]]:
    """Return the keys and items of a dict, a list or a tuple. Other values have none."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, (list, tuple)) else ()


def find(
    value: object, is_wanted: Callable[[Any], object], above: Path = (), seen: Sequence[int] = ()
) -> Iterator[tuple[Path, Any]]:
    """Yield the path and value of each item inside `value`, at any depth, that `is_wanted`."""
    for key, child in children_of(value):
        if is_wanted(child):
            yield (*above, key), child
        elif isinstance(child, (dict, list, tuple)) and id(child) not in seen:
            yield from find(child, is_wanted, (*above, key), (*seen, id(child)))


class References:
    """Objects that a copy refers to instead of duplicating. Each rank maps names to its own."""

    def __init__(self) -> None:
        self.objects: dict[Hashable, object] = {}
        self.by_id: dict[int, object] = {}
        self._names: dict[int, Hashable] = {}

    def add(self, name: Hashable, value: object) -> None:
        """Let copies refer to `value`."""
        self.objects[name] = self.by_id[id(value)] = value
        self._names.setdefault(self._identity(value), name)

    def name_of(self, value: object) -> Hashable | None:
        """Return the name under which `value` was added, or None."""
        return self._names.get(self._identity(value))

    @staticmethod
    def _identity(value: object) -> int:
        # An optimizer and its DistributedOptimizer are two objects that share one `__dict__`.
        return id(vars(value)) if isinstance(value, Optimizer) else id(value)


def copy_state(value: Any, references: References | None = None) -> Any:
    """Return a deep copy."""
    references = references or References()
    try:
        return copy.deepcopy(value, {**_clones_in(value, references), **references.by_id})
    except RuntimeError:  # PyTorch cannot deep-copy a tensor with autograd history, such as a loss.
        data, tensors = pack(value, references)
        copies = [each.detach().clone().requires_grad_(each.requires_grad) for each in tensors]
        return unpack(data, copies, references, gpu_of(tensors))


def _clones_in(value: object, references: References) -> dict[int, Tensor]:
    """Return clones of the plain tensors by id. This is several times faster than `deepcopy`."""
    by_storage: dict[int, dict[int, Tensor]] = {}
    for _, each in find([value], torch.is_tensor):
        if type(each) is Tensor and is_dense(each) and id(each) not in references.by_id:
            start = each.data_ptr() - int(each.storage_offset()) * each.element_size()
            by_storage.setdefault(start, {})[id(each)] = each
    # Views of one storage, such as tied weights, are left to `deepcopy`, which keeps them views.
    return {
        key: each.clone()
        for users in by_storage.values()
        for key, each in users.items()
        if len(users) == 1 and not each.requires_grad and each.grad is None and not vars(each)
    }


def broadcast_state(
    read: Callable[[], Any],
    load: Callable[[Any], object] | None,
    root_rank: int,
    name: str,
    *,
    in_place: bool = False,
    near: Iterable[Tensor] = (),
    references: References | None = None,
) -> None:
    """Call `load` on every rank with what `read` returns on the root. If one fails, all raise.

    Args:
        read: Returns this rank's state.
        load: Receives the root's state. A rank that does not want it passes None.
        root_rank: The rank that sends its values.
        name: The name of the operations, which errors show too.
        in_place: Receive into this rank's own tensors where they fit, and from GPU to GPU.
        near: Tensors that the root has on a GPU arrive on the GPU of these tensors, or else on that
            of this rank's state.
        references: Objects that are not sent, since every rank has its own.
    """
    is_root, references, message = rank() == root_rank, references or References(), None
    with _failing_together(name):
        state = read()
        own = {repr(path): each for path, each in find([state], torch.is_tensor)}
        if is_root:
            data, tensors = pack(state, references, through_host=not in_place)
            paths = {id(each): path for path, each in own.items()}
            message = data, [(paths.get(id(each)), _meta_of(each)) for each in tensors]
    data, metas = broadcast_object(message, root_rank, name)
    gpu = gpu_of([*near, *own.values(), *references.objects.values()])
    if is_root:
        tensors = [dense(each.detach()) for each in tensors]
    else:
        # A tensor that this rank has under several paths can receive only one of their values.
        unique = {id(each): (path, each) for path, each in own.items()}
        targets = dict(unique.values()) if in_place else {}
        tensors = [_receive_buffer(meta, targets.get(path), gpu) for path, meta in metas]
    broadcast_tensors(((f"{name}.{at}", each) for at, each in enumerate(tensors)), root_rank)
    with _failing_together(name):
        if load is not None:
            load(state if is_root else unpack(data, tensors, references, gpu))


def broadcast_tensors(named: Iterable[tuple[str, Tensor]], root_rank: int) -> None:
    """Overwrite each tensor with the root's of the same name."""
    handles = []
    try:
        for name, tensor in named:
            handles.append(broadcast_async_(tensor, root_rank, name))
    finally:
        synchronize_all(handles)


def is_dense(value: object) -> bool:
    """Return whether `value` is a tensor whose elements can be overwritten in its memory."""
    return isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized


def pack(
    value: object, references: References, through_host: bool = False
) -> tuple[bytes, list[Tensor]]:
    """Return a pickle of `value` without its dense tensors, and the list of those tensors."""
    file = io.BytesIO()
    pickler = _Pickler(file, references, through_host)
    pickler.dump(value)
    return file.getvalue(), pickler.tensors


def unpack(data: bytes, tensors: list[Tensor], references: References, gpu: str) -> Any:
    """Undo `pack`. What was on a GPU, and is not among `tensors`, arrives on `gpu`."""
    return _Unpickler(data, tensors, references, gpu).load()


class _Pickler(Pickler):
    def __init__(self, file: io.BytesIO, references: References, through_host: bool) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self._indices: dict[int, int] = {}
        self._references, self._through_host = references, through_host

    def persistent_id(self, value: Any) -> Any:
        if value is _OWN_GPU:
            return "gpu", None
        if (name := self._references.name_of(value)) is not None:
            return "reference", name
        is_plain = type(value) is Tensor and is_dense(value)
        if not (is_plain and (value.is_cpu or (value.is_cuda and not self._through_host))):
            return None
        if self._indices.setdefault(id(value), len(self.tensors)) == len(self.tensors):
            self.tensors.append(value)
        return "tensor", self._indices[id(value)]

    def reducer_override(self, value: Any) -> Any:
        # A plain pickle would store this rank's GPU index. A Parameter gets here through its data.
        if isinstance(value, Tensor) and not isinstance(value, Parameter) and value.is_cuda:
            return _move, (value.detach().cpu(), _OWN_GPU, value.requires_grad)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: bytes, tensors: list[Tensor], references: References, gpu: str
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._references, self._gpu = tensors, references, gpu

    def persistent_load(self, identifier: Any) -> Any:
        kind, key = identifier
        if kind == "gpu":
            return self._gpu
        return self._tensors[key] if kind == "tensor" else self._references.objects.get(key)


def _move(tensor: Tensor, device: str, requires_grad: bool) -> Tensor:
    return tensor.to(device).requires_grad_(requires_grad)


class _TensorMeta(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool  # Some state of a parameter on a GPU stays on the CPU, such as Adam's step.
    requires_grad: bool


def _meta_of(tensor: Tensor) -> _TensorMeta:
    return _TensorMeta(tuple(tensor.shape), tensor.dtype, tensor.is_cpu, tensor.requires_grad)


def _receive_buffer(meta: _TensorMeta, own: Tensor | None, gpu: str) -> Tensor:
    is_plain = type(own) is Tensor and is_dense(own) and not own.is_meta
    # A stride of 0 means an expanded tensor, whose elements share their memory.
    if own is not None and is_plain and _meta_of(own) == meta and 0 not in own.stride():
        return own
    device = "cpu" if meta.is_cpu else gpu
    target = torch.empty(meta.shape, dtype=meta.dtype, device=device)
    return target.requires_grad_(meta.requires_grad)


def gpu_of(values: Iterable[object]) -> str:
    """Return the device of the first tensor that is on a GPU."""
    on_gpus = (each for each in values if isinstance(each, Tensor) and each.is_cuda)
    return next((str(each.device) for each in on_gpus), "cuda")  # "cuda" is the current device.


@contextlib.contextmanager
def _failing_together(name: str) -> Iterator[None]:
    """Raise on all ranks if the block raises on one. That rank raises its original error."""
    try:
        yield
    except HorovodInternalError:  # The job has failed, so the other ranks raise too.
        raise
    except Exception as error:
        allgather_object(repr(error), name)
        raise
    for other, failure in enumerate(allgather_object(None, name)):
        if failure is not None:
            raise PermanentHorovodInternalError(f"{name} failed on rank {other}: {failure}")
