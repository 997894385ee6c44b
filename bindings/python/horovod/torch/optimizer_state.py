"""Broadcasts an optimizer's state and options."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.objects import allgather_object
from horovod.torch.gradients.record import add_placeholder
from horovod.torch.state_transfer import broadcast_state, find, is_dense

_NAME = "broadcast_optimizer_state"
# A PyTorch that has this context warns, outside it, if a state's type is not its parameter's.
_preserving_dtypes = getattr(torch.optim, "preserve_state_dtype_on_load", contextlib.nullcontext)


class _ParameterKey(NamedTuple):
    """Replaces a parameter as a key of `optimizer.state`."""

    position: int


class _RawState(NamedTuple):
    """The `param_groups` and the `state` of one optimizer, without its parameters."""

    options: list[dict[str, Any]]
    state: dict[Any, Any]


class OptimizerState(NamedTuple):
    """A state dict, and the raw groups and state of the optimizer and of those that it holds.

    Both share their tensors. The raw form repairs what `load_state_dict` alone would get wrong:
    PyTorch casts each tensor to its parameter's type, and many wrappers omit their inner optimizer.
    """

    state_dict: Any
    raw: list[_RawState]


def broadcast_optimizer_state(
    optimizer: Optimizer, root_rank: int, model: nn.Module | None = None
) -> None:
    """Copy the root's optimizer state, and options such as the learning rate, to every rank.

    Every rank loads the root's `state_dict`, so only the root needs to have state, as after loading
    a checkpoint. No step is taken. A trainable parameter without a gradient gets a gradient of
    zeros.

    Args:
        optimizer: A plain or distributed optimizer with the same parameter groups on every rank.
        root_rank: The rank that sends its values.
        model: Only needed for sparse embeddings, whose gradient of zeros is then sparse too.

    Raises:
        ValueError: The optimizer is LBFGS.
        HorovodInternalError: The ranks' parameter groups differ, or another rank has failed.
    """
    share_optimizer_state(optimizer, root_rank)
    if hasattr(optimizer, "_broadcast_state"):
        return
    parameters = parameters_of(optimizer)

    _add_zero_gradients(optimizer, parameters, model)


def share_optimizer_state(optimizer: Optimizer, root_rank: int) -> None:
    """Do what `broadcast_optimizer_state` does, but leave the gradients alone."""
    if not hasattr(optimizer, "_broadcast_state"):
        broadcast_plain_state(optimizer, root_rank)
    for each in optimizers_in(optimizer):
        # A sharded or 1-bit optimizer, whose state differs by rank.
        if hasattr(each, "_broadcast_state"):
            each._broadcast_state(root_rank)


def broadcast_plain_state(optimizer: Optimizer, root_rank: int) -> None:
    """Broadcast the state of an optimizer whose state is the same on all ranks."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ValueError("The state of torch.optim.LBFGS cannot be broadcast")
    _check_same_groups(optimizer)
    broadcast_state(
        lambda: read_optimizer(optimizer),
        lambda state: load_optimizer(optimizer, state),
        root_rank,
        _NAME,
        in_place=True,
        near=parameters_of(optimizer),
    )


def read_optimizer(optimizer: Optimizer) -> OptimizerState:
    """Return the optimizer's state. Its tensors are not copies, so the next step changes them."""
    raw = []
    for each in _replicated_in(optimizer):
        keys = {parameter: _ParameterKey(at) for at, parameter in enumerate(parameters_of(each))}
        state = {
            keys.get(key, key): dict(value) if type(value) is dict else value
            for key, value in getattr(each, "state", {}).items()
            if key in keys or not isinstance(key, Tensor)
        }
        raw.append(_RawState(list(map(options_of, each.param_groups)), state))
    return OptimizerState(optimizer.state_dict(), raw)


def load_optimizer(optimizer: Optimizer, state: OptimizerState) -> None:
    """Load `state` without copying its tensors. Each parameter group remains the same dict."""
    optimizers = _replicated_in(optimizer)
    former_groups = [list(each.param_groups) for each in optimizers]
    with _preserving_dtypes():
        optimizer.load_state_dict(state.state_dict)
    for each, groups, raw in zip(optimizers, former_groups, state.raw):
        for index, (group, options) in enumerate(zip(groups, raw.options)):
            parameters = each.param_groups[index]["params"]
            group.clear()
            group.update(params=parameters, **options)
            each.param_groups[index] = group
        _set_state(getattr(each, "state", {}), raw.state, parameters_of(each))


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Return the parameters of all groups."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return a parameter group without its "params"."""
    return {key: value for key, value in group.items() if key != "params"}


def optimizers_in(optimizer: Optimizer) -> list[Any]:
    """Return `optimizer`, and then the optimizers in its attributes, as in Lookahead and SAM."""
    found = [optimizer]
    for outer in found:
        attributes = {name: each for name, each in vars(outer).items() if name != "state"}
        for _, inner in find(attributes, lambda each: isinstance(each, Optimizer)):
            if not any(vars(inner) is vars(each) for each in found):
                found.append(inner)
    return found


def _replicated_in(optimizer: Optimizer) -> list[Any]:
    _, *inner = optimizers_in(optimizer)
    return [optimizer, *(each for each in inner if not hasattr(each, "_broadcast_state"))]


def _check_same_groups(optimizer: Optimizer) -> None:
    sizes = [
        len(group["params"]) for each in optimizers_in(optimizer) for group in each.param_groups
    ]
    first, *rest = allgather_object(sizes, _NAME)
    for rank, theirs in enumerate(rest, start=1):
        if theirs != first:
            raise PermanentHorovodInternalError(
                f"Mismatched optimizers in {_NAME}: the parameter groups have sizes {first} on "
                f"rank 0, but {theirs} on rank {rank}"
            )


def _set_state(state: dict[Any, Any], wanted: dict[Any, Any], parameters: list[Tensor]) -> None:
    loaded = dict(state)
    state.clear()
    for key, value in wanted.items():
        if isinstance(key, _ParameterKey):
            parameter = parameters[key.position]
            state[parameter] = _merge(loaded.get(parameter), value, parameter)
        else:
            state[key] = _merge(loaded.get(key), value, None)


def _merge(loaded: Any, wanted: Any, parameter: Tensor | None) -> Any:
    """Return the values of `wanted`. Reuse matching tensors of `loaded`, which may be views."""
    if type(wanted) is dict:
        present = loaded if isinstance(loaded, dict) else {}
        return {key: _merge(present.get(key), each, parameter) for key, each in wanted.items()}
    if not isinstance(wanted, Tensor):
        return wanted
    if parameter is not None and not wanted.is_cpu:
        wanted = wanted.to(parameter.device)
    if _have_same_form(loaded, wanted):
        if loaded is not wanted:
            loaded.detach().copy_(wanted.detach())
        wanted = loaded
    # Fused optimizers assume that the state has the same strides as the parameter.
    if (
        parameter is not None
        and is_dense(wanted)
        and (wanted.shape, wanted.device) == (parameter.shape, parameter.device)
        and wanted.is_contiguous()
        and not parameter.is_contiguous()
    ):
        return torch.empty_like(parameter, dtype=wanted.dtype).copy_(wanted)
    return wanted


def _have_same_form(first: Any, second: Any) -> bool:
    forms = [(each.shape, each.dtype, each.device) for each in (first, second) if is_dense(each)]
    return len(forms) == 2 and forms[0] == forms[1]


def _add_zero_gradients(
    optimizer: Optimizer, parameters: list[Tensor], model: nn.Module | None
) -> None:
    sparse = {
        module.weight
        for module in (model.modules() if model is not None else ())
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse
    }
    for parameter in parameters:
        add_placeholder(
            parameter, parameter in sparse or isinstance(optimizer, torch.optim.SparseAdam)
        )
