"""Describes tensors to the library, which accepts only contiguous row-major memory."""

from __future__ import annotations

from typing import Any, ContextManager, Sequence, Tuple, Union

import torch
from packaging.version import Version
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from horovod import _native
from horovod.torch.streams import GpuBufferGuard, is_on_gpu

Buffer = Union[
    Tuple[object, int, int, Tuple[int, ...], int],
    Tuple[GpuBufferGuard, int, int, Tuple[int, ...], int, int, int],
]

# Old versions of PyTorch lack some of the unsigned types.
DTYPES = {
    getattr(torch, name): code for name, code in _native.DTYPES.items() if hasattr(torch, name)
}
# The library lacks these types, so they are sent in a wider type that holds all their values.
_WIDER = {
    **{getattr(torch, name): torch.float32 for name in dir(torch) if name.startswith("float8_")},
    torch.complex32: torch.complex64,
}
# PyTorch 2 warns unless `check_invariants` is given. PyTorch 1.13 has no such argument.
_UNCHECKED: dict[str, Any] = (
    {} if Version(torch.__version__).major < 2 else {"check_invariants": False}
)
# Keeps a tensor's memory alive. PyTorch 1.13 has only `detach`, which is slower.
_hold_storage = getattr(Tensor, "untyped_storage", Tensor.detach)
_native.define_plain_tensors(
    (Tensor, torch.nn.Parameter),
    {dtype: code for dtype, code in DTYPES.items() if not dtype.is_complex},
    _hold_storage,
    torch.empty_like,
    getattr(Tensor, "__dlpack_c_exchange_api__", None),
)


def needs_gradient(tensor: object) -> bool:
    """Return whether autograd must record an operation on `tensor`."""
    return getattr(tensor, "requires_grad", False) and torch.is_grad_enabled()


def dense(tensor: Tensor) -> Tensor:
    """Return `tensor` if it is contiguous and of a supported type, or else such a copy.

    Even a tensor without gaps is copied unless it is in row-major order, because another rank may
    hold the same values with other strides.
    """
    if not (
        isinstance(tensor, Tensor)
        and (tensor.is_cpu or is_on_gpu(tensor))
        and tensor.layout is torch.strided
        and tensor.dtype in DTYPES
    ):
        if getattr(tensor, "dtype", None) in _WIDER:
            return dense(tensor.detach().to(_WIDER[tensor.dtype]))
        raise _refusal(tensor)
    if tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj():
        return tensor
    return tensor.detach().resolve_neg().resolve_conj().contiguous()


def new_output(tensor: Tensor, source: Tensor) -> Tensor:
    """Return memory for a result shaped like `tensor`, where `source` is `dense(tensor)`."""
    return torch.empty_like(source) if source is tensor else source


def describe(source: Tensor, output: Tensor) -> Buffer:
    """Describe a dense input and its output. The output is the input, or a tensor of ours.

    This keeps the input's storage alive, not the tensor. While an asynchronous or interrupted
    operation runs, the caller may point the tensor at other memory, as `Module.to` does.
    """
    if not source.is_cpu:
        guard = GpuBufferGuard(source, output)
        addresses = source.data_ptr(), output.data_ptr()
        place = guard.device, guard.stream.cuda_stream
        return (guard, *addresses, source.shape, DTYPES[source.dtype], *place)
    return (
        (_hold_storage(source), output),
        source.data_ptr(),
        output.data_ptr(),
        source.shape,
        DTYPES[source.dtype],
    )


def write_back(tensor: Tensor, result: Tensor) -> Tensor:
    """Finish an in-place operation: copy `result` into `tensor`, if `dense` made a copy."""
    if result is not tensor:
        overwrite(tensor, result)
    return tensor


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy into `tensor` without autograd noticing, as the library does, in any grad mode."""
    with writing_to(tensor):
        tensor.data.copy_(values)


def writing_to(tensor: Tensor) -> ContextManager[object]:
    """Return the mode in which `tensor` may be changed in place."""
    return torch.inference_mode() if tensor.is_inference() else torch.no_grad()


def restore(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `result` in the type that the input had before `dense`."""
    return result if result.dtype is dtype else result.to(dtype)


def adopt(result: Any, dtype: torch.dtype) -> Tensor:
    """Wrap memory that the library allocated in a tensor, for an input of type `dtype`."""
    if isinstance(result, Tensor):
        # The tensor was allocated on another stream, so tell the allocator that this one uses it.
        result.record_stream(torch.cuda.current_stream(result.device))
        return restore(result, dtype)
    return restore(from_dlpack(result).view(_WIDER.get(dtype, dtype)), dtype)


def empty_shared(size: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialized CPU tensor in memory that the ranks of this host share.

    When a process set is on one host and all its ranks pass such tensors, or contiguous views of
    them, `allreduce_` and `reducescatter` copy nothing. In every other way it is an ordinary
    tensor, except that it cannot grow. It needs no `init`, and a forked child gets a copy.

    Args:
        size: The shape.
        dtype: The type of the elements. The default is PyTorch's.

    Raises:
        MemoryError: The system has no such memory.
    """
    form = torch.empty(size, dtype=dtype, device="meta")
    if form.numel() == 0:
        return torch.empty_like(form, device="cpu")
    memory = from_dlpack(_native.allocate_shared(form.numel() * form.element_size()))
    return memory.view(form.dtype).view(form.shape).detach()


def new_sparse(indices: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    """Make a sparse COO tensor of indices that are known to be valid."""
    return torch.sparse_coo_tensor(indices, values, shape, **_UNCHECKED)


def _refusal(tensor: object) -> Exception:
    if not isinstance(tensor, Tensor):
        return TypeError(f"Expected a torch.Tensor, not {type(tensor).__name__}")
    if not tensor.is_cpu and not is_on_gpu(tensor):
        return NotImplementedError(
            f"Tensors on the device '{tensor.device}' are not supported, only those on the CPU "
            "or an NVIDIA GPU; pass tensor.cpu()"
        )
    if tensor.layout is not torch.strided:
        return NotImplementedError(
            f"Tensors of layout {tensor.layout} are not supported here; pass tensor.to_dense(), "
            "or use sparse_allreduce_async"
        )
    return ValueError(f"Tensor type {tensor.dtype} is not supported")
