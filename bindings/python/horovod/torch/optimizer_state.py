"""Gives every rank the root's optimizer state and options."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.objects import allgather_object, broadcast_object
from horovod.torch.gradients.layouts import zero_gradient
from horovod.torch.model_state import broadcast_parameters

_NAME = "broadcast_optimizer_state"


class _TensorOutline(NamedTuple):
    """Stands for a tensor in the pickled state. The values follow, without a copy."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool  # Beside a parameter on a GPU, some state stays there, such as Adam's step.


class _FromGpu(NamedTuple):
    """A tensor that travels in the pickle, where it would keep the index of the root's GPU."""

    on_cpu: Tensor


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: nn.Module | None = None
) -> None:
    """Copy the root's optimizer state, and its options such as the learning rate, to every rank.

    Only the root needs to have state, as after loading a checkpoint. No step is taken. A trainable
    parameter without a gradient gets one of zeros.

    Args:
        optimizer: Plain or distributed. It has the same parameter groups on every rank.
        root_rank: The rank whose values everybody gets.
        model: For its sparse embeddings that gradient is sparse, as it is under SparseAdam.

    Raises:
        ValueError: The optimizer is LBFGS.
        HorovodInternalError: The ranks' parameter groups differ.
    """
    if hasattr(optimizer, "_broadcast_state"):  # Its state differs from rank to rank.
        optimizer._broadcast_state(root_rank)
    else:
        broadcast_plain_state(optimizer, root_rank, model)


def broadcast_plain_state(
    optimizer: Optimizer, root_rank: int, model: nn.Module | None = None
) -> None:
    """Do what `broadcast_optimizer_state` does for a state that is the same on all ranks."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("The state of torch.optim.LBFGS cannot be broadcast")
    _check_same_groups(optimizer)
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    own_options = [_options_of(group) for group in optimizer.param_groups]
    own_outlines = [_outline(optimizer.state.get(parameter, {})) for parameter in parameters]
    options, outlines = broadcast_object((own_options, own_outlines), root_rank, _NAME)

    for group, group_options in zip(optimizer.param_groups, options):
        for key, value in group_options.items():
            group[key] = _unpack(value, group["params"][0]) if group["params"] else value
    tensors = {}
    for index, (parameter, outline) in enumerate(zip(parameters, outlines)):
        state = _conform(optimizer, parameter, outline)
        for key, value in outline.items():
            if isinstance(value, _TensorOutline):
                tensors[f"optimizer.state.{index}.{key}"] = state[key]
    broadcast_parameters(tensors, root_rank)

    _add_zero_gradients(optimizer, parameters, model)


def _check_same_groups(optimizer: Optimizer) -> None:
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    first, *rest = allgather_object(sizes, _NAME)
    for rank, theirs in enumerate(rest, start=1):
        if theirs != first:
            raise PermanentHorovodInternalError(
                f"Mismatched optimizers in {_NAME}: the parameter groups have sizes {first} on "
                f"rank 0, but {theirs} on rank {rank}"
            )


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: _pack(value) for key, value in group.items() if key != "params"}


def _outline(state: dict[str, Any]) -> dict[str, Any]:
    # A sparse tensor, such as the momentum of a sparse gradient, travels in the pickle.
    return {
        key: _outline_of(value)
        if isinstance(value, Tensor) and not value.is_sparse
        else _pack(value)
        for key, value in state.items()
    }


def _outline_of(tensor: Tensor) -> _TensorOutline:
    return _TensorOutline(tuple(tensor.shape), tensor.dtype, tensor.is_cpu)


def _pack(value: object) -> object:
    return _FromGpu(value.cpu()) if isinstance(value, Tensor) and not value.is_cpu else value


def _unpack(value: object, parameter: Tensor) -> object:
    return value.on_cpu.to(parameter.device) if isinstance(value, _FromGpu) else value


def _conform(optimizer: Optimizer, parameter: Tensor, outline: dict[str, Any]) -> dict[str, Any]:
    """Give a parameter's state the entries of `outline`, keeping the tensors that fit."""
    if not outline:
        optimizer.state.pop(parameter, None)
        return {}
    old = optimizer.state.get(parameter, {})
    optimizer.state[parameter] = state = {
        key: _room_for(value, old.get(key), parameter)
        if isinstance(value, _TensorOutline)
        else _unpack(value, parameter)
        for key, value in outline.items()
    }
    return state


def _room_for(outline: _TensorOutline, present: object, parameter: Tensor) -> Tensor:
    if isinstance(present, Tensor) and not present.is_sparse and _outline_of(present) == outline:
        return present
    if outline.is_cpu and not parameter.is_cpu:
        return torch.empty(outline.shape, dtype=outline.dtype, device="cpu")
    if outline.shape == parameter.shape:
        # Fused optimizers count on state that has the parameter's strides.
        return torch.empty_like(parameter, dtype=outline.dtype)
    return parameter.new_empty(outline.shape, dtype=outline.dtype)


def _add_zero_gradients(
    optimizer: Optimizer, parameters: list[Tensor], model: nn.Module | None
) -> None:
    sparse = {
        module.weight
        for module in (model.modules() if model is not None else ())
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
    }
    for parameter in parameters:
        if parameter.requires_grad and parameter.grad is None:
            is_sparse = parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam)
            parameter.grad = zero_gradient(parameter, sparse_dims=int(is_sparse))
