"""The private names of PyTorch that training needs. If one is gone, the import says so."""

from __future__ import annotations

import functools
from operator import attrgetter
from typing import Any, Callable, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from horovod.torch.compiling import eager


def _find(holder: object, name: str, since: str = "1.13", before: Any = None) -> Any:
    """Return an attribute, or `before` in a PyTorch that is too old to have it."""
    if torch.__version__ < since:
        return before
    if not hasattr(holder, name):
        raise ImportError(f"Roundel needs {name}, which PyTorch {torch.__version__} does not have")
    return getattr(holder, name)


_HAS_ACCUMULATION_HOOKS = torch.__version__ >= "2.1"
_queue_callback = _find(_find(torch.autograd.Variable, "_execution_engine"), "queue_callback")
_current_node = _find(torch._C, "_current_autograd_node", "2.1", lambda: None)
_count_users = _find(torch._C, "_storage_Use_Count", "2.1")
_GradScaler: Any = _find(torch.amp, "GradScaler", "2.3") or torch.cuda.amp.GradScaler
_unscale_gradients = _find(_GradScaler, "_unscale_grads_")

# Differs between any two backward passes, also when one runs inside the other.
current_graph_task: Callable[[], object] = _find(torch._C, "_current_graph_task_id", "2.1", object)
# Takes a device's index. It is ten times as fast as `torch.cuda.current_stream`.
current_raw_stream: Callable[[int], int] = (
    _find(torch._C, "_cuda_getCurrentRawStream") if torch.version.cuda else lambda device: 0
)
foreach_norm: Callable[[Sequence[Tensor]], Sequence[Tensor]] = _find(torch, "_foreach_norm")


def is_in_backward() -> bool:
    """Return False if this thread is certainly in no backward pass."""
    return current_graph_task() != -1


def versions_of(tensors: Sequence[Tensor | None]) -> list[int]:
    """Return for each a number that grows with each write, unless that goes through `.data`."""
    try:
        return list(map(attrgetter("_version"), tensors))
    except (AttributeError, RuntimeError):
        return [0 if each is None or each.is_inference() else each._version for each in tensors]


def values_of(gradient: Tensor) -> Tensor:
    """Return a sparse tensor's entries without summing equal indices, and a dense one as is."""
    return gradient._values() if gradient.is_sparse else gradient


def is_view(tensor: Tensor) -> bool:
    """Return whether `tensor` was made as a view of another."""
    return tensor._base is not None


def have_own_memory(tensors: Sequence[Tensor]) -> bool:
    """Return whether it is certain that no other tensor has the memory of any of these."""
    if _count_users is None:
        return False
    storages = list(map(Tensor.untyped_storage, tensors))
    # The tensor is one user, and its storage object is another.
    return bool(max(map(_count_users, map(attrgetter("_cdata"), storages))) <= 2)


def buffers_of(module: torch.nn.Module) -> list[tuple[str, Tensor | None]]:
    """Return a module's own buffers, with those that are None, which `named_buffers` omits."""
    return list(module._buffers.items())


def forget_unscaling(scaler: Any) -> None:
    """If this is a GradScaler, let it begin a new step although `update` has not been called."""
    if isinstance(scaler, _GradScaler) and scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def after_accumulation(parameter: Tensor, hook: Callable[..., None]) -> RemovableHandle:
    """Call `hook` each time that autograd has added to `.grad`, while the handle is kept."""
    handle: Any
    if _HAS_ACCUMULATION_HOOKS:
        handle = parameter.register_post_accumulate_grad_hook(hook)
        return handle  # type: ignore[no-any-return]
    with torch.enable_grad():
        view: Any = parameter.view_as(parameter)
    accumulator = view.grad_fn.next_functions[0][0]
    handle = accumulator.register_hook(hook)
    handle.accumulator = accumulator  # The node lives only while somebody holds it.
    return handle  # type: ignore[no-any-return]


def count_accumulation_hooks(parameter: Tensor) -> int:
    """Return how many `register_post_accumulate_grad_hook` has added."""
    return len(parameter._post_accumulate_grad_hooks or ()) if _HAS_ACCUMULATION_HOOKS else 0


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass or one of these callbacks, run `callback` as the pass ends.

    Reentrant checkpointing runs a pass inside a node of another. Then it is the outer pass's end.
    """

    _queue_callback(functools.partial(_run_or_pass_on, callback))


@eager
def _run_or_pass_on(callback: Callable[[], None]) -> None:
    node = _current_node()
    followers = [each for each, _ in node.next_functions if each is not None] if node else []
    if not followers:
        callback()
        return

    def queue_in_outer_pass(_gradients: object) -> None:
        while handles:
            handles.pop().remove()
        after_backward(callback)

    handles = [each.register_prehook(queue_in_outer_pass) for each in followers]


@functools.lru_cache(maxsize=None)
def intercept_grad_scaler() -> None:
    """Let our optimizers take part when GradScaler looks for an overflow.

    A rank that saw one alone would skip its step. GradScaler has no hook for this, so we wrap the
    method that looks. It is unchanged for every optimizer that is not ours and holds none of ours.
    """

    @eager
    def unscale(scaler: Any, optimizer: Any, scale: Tensor, zero: Tensor, allow_fp16: bool) -> Any:
        def look(holder: object) -> Any:
            return _unscale_gradients(scaler, holder, scale, zero, allow_fp16)

        for each in (optimizer, *getattr(optimizer, "__dict__", {}).values()):
            if hasattr(type(each), "_horovod_unscale"):
                return each._horovod_unscale(look, zero)
        return look(optimizer)

    _GradScaler._unscale_grads_ = unscale
