"""Presents tensors to the library, which knows only dense row-major memory."""

from __future__ import annotations

from typing import Any, ContextManager, Tuple, Union

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from horovod import _native
from horovod.torch.streams import Loan, is_on_gpu

Buffer = Union[
    Tuple[object, int, int, Tuple[int, ...], int],
    Tuple[Loan, int, int, Tuple[int, ...], int, int, int],
]

# Old versions of PyTorch lack some of the unsigned types.
DTYPES = {
    getattr(torch, name): code for name, code in _native.DTYPES.items() if hasattr(torch, name)
}
# These travel in a type that holds all their values.
_WIDER = {
    **{getattr(torch, name): torch.float32 for name in dir(torch) if name.startswith("float8_")},
    torch.complex32: torch.complex64,
}
# PyTorch warns unless it is told whether to check, which 1.13 cannot be.
_UNCHECKED: dict[str, Any] = (
    {} if torch.__version__.startswith("1.") else {"check_invariants": False}
)
# PyTorch 1.13 has only the slower way.
_hold_storage = getattr(Tensor, "untyped_storage", Tensor.detach)
_native.define_plain_tensors(
    (Tensor, torch.nn.Parameter),
    {dtype: code for dtype, code in DTYPES.items() if not dtype.is_complex},
    _hold_storage,
    torch.empty_like,
)


def needs_gradient(tensor: object) -> bool:
    """Return whether autograd has to see an operation on `tensor`."""
    return getattr(tensor, "requires_grad", False) and torch.is_grad_enabled()


def dense(tensor: Tensor) -> Tensor:
    """Return `tensor` if the library can read its memory, and else a copy that it can read.

    Even a tensor without gaps is copied unless it is in row-major order, because another rank may
    hold the same values under other strides.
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
    """Describe a dense input, and an output that is either the input or the library's own.

    The caller may point its tensor at other memory, as `Module.to` does, while the operation runs:
    after an asynchronous call, or an interrupted one. So it is the storage that is kept alive.
    """
    if not source.is_cpu:
        loan = Loan(source, output)
        addresses = source.data_ptr(), output.data_ptr()
        place = loan.device, loan.stream.cuda_stream
        return (loan, *addresses, source.shape, DTYPES[source.dtype], *place)
    return (
        (_hold_storage(source), output),
        source.data_ptr(),
        output.data_ptr(),
        source.shape,
        DTYPES[source.dtype],
    )


def write_back(tensor: Tensor, result: Tensor) -> Tensor:
    """End an in-place operation that worked on `result`, which is `dense(tensor)`."""
    if result is not tensor:
        overwrite(tensor, result)
    return tensor


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copy into `tensor` as the library does: unseen by autograd, whatever the current mode."""
    with writing_to(tensor):
        tensor.data.copy_(values)


def writing_to(tensor: Tensor) -> ContextManager[object]:
    """Return the mode in which `tensor` may be changed in place."""
    return torch.inference_mode() if tensor.is_inference() else torch.no_grad()


def restore(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `result` in the type that the input had before `dense`."""
    return result if result.dtype is dtype else result.to(dtype)


def adopt(result: Any, dtype: torch.dtype) -> Tensor:
    """Make a tensor of memory that the library allocated for an input of this type."""
    if isinstance(result, Tensor):
        # It was made on another stream, so the allocator must hear of this one.
        result.record_stream(torch.cuda.current_stream(result.device))
        return restore(result, dtype)
    return restore(from_dlpack(result).view(_WIDER.get(dtype, dtype)), dtype)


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
