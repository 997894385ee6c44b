"""All private PyTorch names that training uses. If one is missing, importing this fails clearly."""

from __future__ import annotations

import ctypes
import functools
import re
from operator import attrgetter
from pathlib import Path
from typing import Any, Callable, Sequence

import torch
from packaging.version import Version
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from horovod.torch.compiling import eager


def is_pytorch_at_least(version: str) -> bool:
    """Return whether the installed PyTorch is this release or a later one."""
    return Version(torch.__version__) >= Version(version)


def _find(holder: object, name: str, since: str = "0", before: Any = None) -> Any:
    """Return an attribute of `holder`, or `before` if PyTorch is older than `since`."""
    if not is_pytorch_at_least(since):
        return before
    if not hasattr(holder, name):
        raise ImportError(f"Roundel needs {name}, which PyTorch {torch.__version__} does not have")
    return getattr(holder, name)


_HAS_ACCUMULATION_HOOKS = is_pytorch_at_least("2.1")
_queue_callback = _find(_find(torch.autograd.Variable, "_execution_engine"), "queue_callback")
_current_node = _find(torch._C, "_current_autograd_node", "2.1", lambda: None)
_count_users = _find(torch._C, "_storage_Use_Count", "2.1" if torch.version.cuda else "2.9")
_is_profiling = _find(torch.autograd, "_profiler_enabled")
_end_with_future = _find(torch.profiler.record_function, "_call_end_callbacks_on_future")
_version_of, _address_of = attrgetter("_version"), attrgetter("_cdata")
_GradScaler: Any = _find(torch.amp, "GradScaler", "2.3") or torch.cuda.amp.GradScaler
_unscale_gradients = _find(_GradScaler, "_unscale_grads_")

# Returns a different value in each backward pass, even when one runs inside another.
current_graph_task: Callable[[], object] = _find(torch._C, "_current_graph_task_id", "2.1", object)
# Takes a device's index. It is ten times as fast as `torch.cuda.current_stream`.
current_raw_stream: Callable[[int], int] = (
    _find(torch._C, "_cuda_getCurrentRawStream") if torch.version.cuda else lambda device: 0
)
foreach_norm: Callable[[Sequence[Tensor]], Sequence[Tensor]] = _find(torch, "_foreach_norm")

_ALLOCATOR_SYMBOLS = (
    "_ZN3c1015GetCPUAllocatorEv",
    "_ZN3c1022GetDefaultCPUAllocatorEv",
    "_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh",
    "_ZN5torch8autograd25get_current_graph_task_idEv",
)


def is_in_backward() -> bool:
    """Return False if this thread is certainly in no backward pass."""
    return current_graph_task() != -1


def begin_profiler_event(name: str) -> Any:
    """Return a future that any thread may complete to end the event, or None without a profiler."""
    if not _is_profiling():
        return None
    end: Any = torch.futures.Future()
    with torch.profiler.record_function(name) as event:
        _end_with_future(event, end)
    return end


def versions_of(tensors: Sequence[Tensor | None]) -> list[int]:
    """Return each tensor's version counter. Every write raises it, except through `.data`."""
    try:
        return list(map(_version_of, tensors))
    except (AttributeError, RuntimeError):
        return [0 if each is None or each.is_inference() else each._version for each in tensors]


def values_of(gradient: Tensor) -> Tensor:
    """Return a sparse tensor's entries without summing equal indices, and a dense one as is."""
    return gradient._values() if gradient.is_sparse else gradient


def is_view(tensor: Tensor) -> bool:
    """Return whether `tensor` was made as a view of another."""
    return tensor._base is not None


def have_own_memory(tensors: Sequence[Tensor]) -> bool:
    """Return True only if no other tensor shares the storage of any of these."""
    if _count_users is None:
        return False
    storages = list(map(Tensor.untyped_storage, tensors))
    # The tensor is one user, and its storage object is another.
    return bool(max(map(_count_users, map(_address_of, storages))) <= 2)


def find_cpu_allocator() -> tuple[tuple[int, ...], int, int, int] | None:
    """Return what the extension needs to install a CPU allocator, or None if any of it is missing.

    That is the addresses of four C++ functions, the number of virtual methods of `c10::Allocator`,
    and the positions of `allocate` and `raw_deleter` among them. The methods differ between
    releases, so they are read from the header that comes with PyTorch.
    """
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = [library[symbol] for symbol in _ALLOCATOR_SYMBOLS]
        header = Path(torch.__file__).with_name("include") / "c10/core/Allocator.h"
        code = re.sub(r"//.*|/\*[\s\S]*?\*/", "", header.read_text(encoding="utf-8"))
    except (OSError, AttributeError):
        return None
    body = re.search(r"^struct C10_API Allocator \{$(.*?)^\};", code, re.MULTILINE | re.DOTALL)
    if body is None:
        return None
    # A virtual destructor has two entries in the table of methods.
    methods = ["", *re.findall(r"\bvirtual\s+([^(]*\([^)]*\))", body[1])]
    expected = "~Allocator()", "DataPtr allocate(size_t n)", "DeleterFnPtr raw_deleter()"
    if not set(expected) <= set(methods) or methods[1] != expected[0] or "#" in body[1]:
        return None
    addresses = tuple(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
    return addresses, len(methods), methods.index(expected[1]), methods.index(expected[2])


def buffers_of(module: torch.nn.Module) -> list[tuple[str, Tensor | None]]:
    """Return a module's own buffers, with those that are None, which `named_buffers` omits."""
    return list(module._buffers.items())


def forget_unscaling(scaler: Any) -> None:
    """If `scaler` is a GradScaler, let it begin a new step without a call of `update`."""
    if isinstance(scaler, _GradScaler) and scaler.is_enabled():
        scaler._per_optimizer_states.clear()


def after_accumulation(parameter: Tensor, hook: Callable[..., None]) -> RemovableHandle:
    """Call `hook` whenever autograd has accumulated into `.grad`. The handle must be kept."""
    handle: Any
    if _HAS_ACCUMULATION_HOOKS:
        handle = parameter.register_post_accumulate_grad_hook(hook)
        return handle  # type: ignore[no-any-return]
    with torch.enable_grad():
        view: Any = parameter.view_as(parameter)
    accumulator = view.grad_fn.next_functions[0][0]
    handle = accumulator.register_hook(hook)
    handle.accumulator = accumulator  # The node is freed unless a reference to it is kept.
    return handle  # type: ignore[no-any-return]


def count_accumulation_hooks(parameter: Tensor) -> int:
    """Return how many hooks `register_post_accumulate_grad_hook` has added."""
    return len(parameter._post_accumulate_grad_hooks or ()) if _HAS_ACCUMULATION_HOOKS else 0


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the current backward pass ends. Such a callback may call this too.

    Reentrant checkpointing runs a pass inside a node of another pass. The callback then runs at the
    end of the outer pass.
    """

    _queue_callback(functools.partial(_run_or_pass_on, callback))


@eager
def _run_or_pass_on(callback: Callable[[], None]) -> None:
    node = _current_node()
    next_nodes = [each for each, _ in node.next_functions if each is not None] if node else []
    if not next_nodes:
        callback()
        return

    def queue_in_outer_pass(_gradients: object) -> None:
        while handles:
            handles.pop().remove()
        after_backward(callback)

    handles = [each.register_prehook(queue_in_outer_pass) for each in next_nodes]


@functools.lru_cache(maxsize=None)
def intercept_grad_scaler() -> None:
    """Let our optimizers take part when GradScaler checks for an overflow.

    Otherwise a rank that alone saw an overflow would skip its step alone. GradScaler has no hook
    for this, so we wrap its `_unscale_grads_`. That method behaves as before for an optimizer that
    is not ours and does not hold one of ours.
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
