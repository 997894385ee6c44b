"""torch.distributed counts elements where the library counts rows, so tensors travel flat."""

from __future__ import annotations

from typing import Sequence

from torch import Tensor

from horovod.torch.buffers import dense, overwrite


def flat(tensor: Tensor) -> Tensor:
    """Return the elements in one dimension, in memory that the library can read."""
    return dense(tensor).detach().view(-1)


def fill(output: Tensor, values: Tensor) -> None:
    """Copy as many values as `output` has, unseen by autograd."""
    overwrite(output, values.view(output.shape))


def overlap(first: Tensor, second: Tensor) -> bool:
    """Return whether two dense tensors share memory."""
    return (
        first.data_ptr() < second.data_ptr() + second.nbytes
        and second.data_ptr() < first.data_ptr() + first.nbytes
    )


def check_parts(
    operation: str, wholes: Sequence[Tensor], parts: Sequence[Tensor], count: int
) -> None:
    """Raise unless each whole has room for just `count` of its part."""
    if len(wholes) != len(parts):
        raise ValueError(f"{operation} needs as many outputs as inputs")
    for whole, part in zip(wholes, parts):
        check_alike(operation, [whole, part])
        if whole.numel() != count * part.numel():
            raise ValueError(
                f"{operation} needs a tensor of {count} x {part.numel()} elements, "
                f"not one of shape {list(whole.shape)}"
            )


def check_alike(operation: str, tensors: Sequence[Tensor]) -> None:
    """Raise unless all have one type and one device."""
    kinds = {f"{each.dtype} on {each.device}" for each in tensors}
    if len(kinds) > 1:
        raise ValueError(f"{operation} cannot mix {' and '.join(sorted(kinds))}")
