"""PyTorch tensors whose memory is that of the simulated GPU. A script runs on them like this:

    simulated_gpu.install()
    hvd.init()
    model = simulated_gpu.to_device(model, hvd.local_rank())

An operation on them reads its inputs on the current stream, which makes the host wait, computes on
the CPU, and writes without waiting. Views and new empty tensors touch no memory. To PyTorch's own
code their `device` is the CPU, since autograd would look for a real GPU; `is_cpu` is false.
"""

import contextlib
import copy
import os
import threading
from typing import NamedTuple

import torch
from gpu_double import VARIABLES, double
from torch import Tensor, nn
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_flatten, tree_map

from horovod.torch import cuda_calls

_aten = torch.ops.aten
_READ_NOTHING = _aten.empty_like, _aten.new_empty, _aten.new_empty_strided
_MIX_DEVICES = _aten.copy_, _aten.index, _aten.index_put_
_current = threading.local()


class Stream(NamedTuple):
    device: int
    cuda_stream: int = 0


def new_stream(device):
    return Stream(device, double.create_stream(device))


def current_stream(device):
    return vars(_current).get(str(device), Stream(device))


def set_stream(stream):
    vars(_current)[str(stream.device)] = stream


@contextlib.contextmanager
def using(stream):
    previous = current_stream(stream.device)
    set_stream(stream)
    try:
        yield
    finally:
        set_stream(previous)


def make_wait(stream, other):
    double.wait_stream(stream.device, stream.cuda_stream, other.cuda_stream)


def install():
    """Call it before the first operation on a GPU."""
    os.environ.update(VARIABLES)
    cuda_calls.device_of = lambda tensor: tensor.gpu if isinstance(tensor, GpuTensor) else None
    cuda_calls.current_stream = current_stream
    cuda_calls.foreign_stream = Stream
    cuda_calls.new_stream = new_stream
    cuda_calls.using = using
    cuda_calls.future = lambda device: torch.futures.Future()
    cuda_calls.make_wait = make_wait
    cuda_calls.record_use = _record_use
    cuda_calls.new_tensor = _new_tensor


def to_device(value, index):
    """Returns a copy of a tensor on that GPU, or moves a module's parameters and buffers there."""
    if isinstance(value, Tensor):
        return _upload(value.detach().cpu().clone(), index).requires_grad_(value.requires_grad)
    moved = {}
    for module in value.modules():
        for name, each in list(module._parameters.items()):
            if each is not None:
                if each not in moved:
                    moved[each] = nn.Parameter(to_device(each, index), each.requires_grad)
                module._parameters[name] = moved[each]
        for name, each in list(module.named_buffers(recurse=False)):
            setattr(module, name, to_device(each, index))
    return value


class _Memory:
    def __init__(self, device, size):
        self.device, self.size, self._free = device, size, double.free
        self.address = double.allocate(device, size, current_stream(device).cuda_stream) or 0

    def __del__(self):
        self._free(self.address)


class GpuTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu = False

    @staticmethod
    def __new__(cls, memory, like):
        tensor = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device="cpu"
        )
        tensor.memory = memory
        return tensor

    @property
    def gpu(self):
        return self.memory.device

    def data_ptr(self):
        return self.memory.address + self.storage_offset() * self.element_size()

    def cpu(self):
        return _Mirror().of(self, reads=True).clone()

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"{self.cpu()} on GPU {self.gpu}"

    def __reduce_ex__(self, protocol):
        return to_device, (self.cpu(), self.gpu)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo)
        return nn.Parameter(twin, self.requires_grad) if hasattr(self, "_is_param") else twin

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class _Mirror:
    """Copies on the CPU for one operation. They overlap where the tensors do."""

    def __init__(self):
        self.bytes = {}

    def of(self, tensor, reads):
        memory = tensor.memory
        if memory not in self.bytes:
            self.bytes[memory] = torch.empty(-(-memory.size // 16) * 16 + 16, dtype=torch.uint8)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        storage = self.bytes[memory].untyped_storage()
        mirror = torch.empty(0, dtype=tensor.dtype).set_(storage).as_strided(*layout)
        if reads:
            double.read(mirror.data_ptr(), tensor.data_ptr(), *_extent_and_stream(tensor))
        return mirror

    def owner_of(self, result):
        address = result.untyped_storage().data_ptr()
        return next((key for key, each in self.bytes.items() if each.data_ptr() == address), None)


def _dispatch(func, args, kwargs):
    if torch.Tag.inplace_view in func.tags:
        with no_dispatch():
            return func(*args, **kwargs)
    tensors = [each for each in tree_flatten((args, kwargs))[0] if isinstance(each, Tensor)]
    device = _common_device(func, tensors)
    is_empty = func.overloadpacket in _READ_NOTHING
    mirror, pairs = _Mirror(), []

    def download(value):
        if not isinstance(value, GpuTensor):
            return value
        pairs.append((value, mirror.of(value, reads=not (is_empty or func.is_view))))
        return pairs[-1][1]

    def place(result):
        if not isinstance(result, Tensor) or result.is_sparse or any(result is t for t in tensors):
            return result
        for tensor, copied in pairs:
            if result is copied and not func.is_view:
                return tensor
        if owner := mirror.owner_of(result):
            return GpuTensor(owner, result)
        return _allocate(result, device) if is_empty else _upload(result, device)

    results = func(*tree_map(download, args), **tree_map(download, kwargs))
    written = _written_by(func, args, kwargs)
    for tensor, copied in pairs:
        if any(tensor is each for each in written):
            _write(tensor, copied)
    return tree_map(place, results)


def _common_device(func, tensors):
    devices = {each.gpu for each in tensors if isinstance(each, GpuTensor)}
    has_host = any(each.is_cpu and each.dim() > 0 and each.numel() > 0 for each in tensors)
    if (has_host or len(devices) > 1) and func.overloadpacket not in _MIX_DEVICES:
        raise RuntimeError(f"{func} expected all tensors to be on the same device")
    return min(devices)


def _written_by(func, args, kwargs):
    if func.overloadpacket is _aten.native_batch_norm:  # Its schema does not say so.
        return args[3:5]
    given = {**dict(zip((each.name for each in func._schema.arguments), args)), **kwargs}
    names = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tree_flatten([given.get(name) for name in names])[0]


def _extent_of(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _extent_and_stream(tensor):
    return _extent_of(tensor), current_stream(tensor.gpu).cuda_stream


def _write(tensor, values):
    double.write(tensor.data_ptr(), values.data_ptr(), *_extent_and_stream(tensor))


def _allocate(like, device):
    size = like.storage_offset() * like.element_size() + _extent_of(like)
    return GpuTensor(_Memory(device, size), like)


def _upload(values, device):
    tensor = _allocate(values, device)
    _write(tensor, values)
    return tensor


def _new_tensor(device, shape, dtype):
    return _allocate(torch.empty(shape, dtype=dtype), device)


def _record_use(tensor, stream):
    double.record_stream(tensor.memory.address, stream.cuda_stream)
