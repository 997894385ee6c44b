"""Tracks the parameters and the backward passes of one optimizer, for every kind of wrapper.

It can also report calls of PyTorch's clipping functions, where no tensor would reveal them: at
sharding stage 2, which has no `.grad`, and for gradients that the script itself has assigned. In
all other scripts those functions are not wrapped.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
import types
import weakref
from collections import Counter
from typing import Any, Callable, ContextManager, Dict, Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from horovod.common.layout import size
from horovod.common.life_cycle import count_shutdowns, is_elastic, is_initialized
from horovod.common.process_sets import ProcessSet
from horovod.common.steps import StepProtocol
from horovod.torch import internals
from horovod.torch.compiling import eager
from horovod.torch.gradients.memory import GradientMemory
from horovod.torch.gradients.record import GradientRecord, drop_gradients, is_channels_last
from horovod.torch.replicas import ReplicaCheck

# GradScaler's result: for each device, a tensor that is nonzero if a gradient is not finite.
Overflows = Dict[Any, Tensor]

# After this many reductions without a call of `step`, the replica check counts reductions instead.
_REDUCTIONS_WITHOUT_STEP = 20

_live: weakref.WeakSet[GradientWatcher] = weakref.WeakSet()
_UNNAMED = "allreduce.noname"


def live_watchers() -> list[GradientWatcher]:
    """Return the watchers of all optimizers in this process."""
    return list(_live)


class GradientWatcher:
    """Hooks into backward. A subclass decides what happens to the gradients.

    The hooks are removed when the watcher is freed.

    Attributes:
        names: The script's names for the parameters, and generated ones for those added later.
        records: One for each parameter that the optimizer has now, sorted by name.
        has_peers: False if the optimizer steps alone, in which case there are no hooks.
    """

    _watches_alone = False  # Whether to install hooks even in a job of one rank.
    _serves_in_pass = False  # Whether to send headers on demand during its own backward pass.
    _watches_each_gradient = True  # If False, only the start and end of a pass are reported.
    _most_gradient_bytes: int | None = None  # Set if gradients are freed during backward.

    def __init__(
        self, optimizer: Optimizer, names: dict[Tensor, str], process_set: ProcessSet, passes: int
    ) -> None:
        self.names, self.process_set, self.passes_per_step = names, process_set, passes
        self.records: list[GradientRecord] = []
        self.has_peers = False
        self._optimizer = weakref.ref(optimizer)
        self._current_names = name_parameters(optimizer, names)
        label = min(self._current_names.values(), default="")
        self._protocol = StepProtocol(process_set, label, self._serve_if_idle)
        self._replicas = ReplicaCheck(process_set)
        self._memory = GradientMemory()
        self._compared_step, self._reductions, self._has_just_joined = -1, 0, False
        self._shutdowns = count_shutdowns()
        self._knows_peers = False
        self._watched_ids: list[list[int]] | None = None
        self._record_of: dict[int, GradientRecord] = {}  # By the id of the parameter.
        self._by_size: list[GradientRecord] = []
        self._hooks: dict[GradientRecord, list[RemovableHandle]] = {}
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        # Only autograd holds the callback that ends a pass, so a pass that raises drops it.
        self._end_of_pass: Callable[[], Callable[[], None] | None] = lambda: None
        self._graph_task: object = None
        weakref.finalize(self, _remove_hooks, self._hooks, ())
        internals.intercept_grad_scaler()
        _live.add(self)

    def attach(self) -> None:
        """Start watching. An optimizer that is unpickled before `init` starts later."""
        if is_initialized():
            self.refresh()

    def refresh(self) -> None:
        """Adapt to changes of the job, and of the optimizer's parameters."""
        self._notice_shutdown()
        if not self._knows_peers and (is_initialized() or self._watched_ids is None):
            # A job of one rank has nothing to reduce, unless it can grow.
            may_have_peers = size() > 1 or is_elastic() or self._watches_alone
            self.has_peers = may_have_peers and bool(self.process_set.included())
            self._knows_peers, self._watched_ids = True, []
        if self._protocol.catch_up():
            self._replicas = ReplicaCheck(self.process_set)
            self._compared_step, self._reductions, self._has_just_joined = -1, 0, True
            self._watched_ids = []
        optimizer = self._optimizer()
        if optimizer is None:
            return
        # The records keep the parameters alive, so their ids cannot be reused.
        ids = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if ids != self._watched_ids:
            self._watched_ids = ids
            self._watch(name_parameters(optimizer, self.names))

    def enter(self) -> None:
        """Call this at the start of every optimizer method that the script calls."""
        self._protocol.threads = {threading.get_ident()}
        self.refresh()

    @eager
    def note_step(self) -> None:
        """Count a step that has been taken, and pass the weights to the replica check."""
        self._measure_replicas(self._protocol.applied)
        self._protocol.note_applied()
        self._after_step()

    def abandon(self) -> None:
        """Forget the current step without telling the other ranks, since the job is ending."""
        self._leave_pass()

    def reset_after_rejoin(self) -> None:
        """After an elastic reset, return to the state of a worker that has just started."""
        self.refresh()
        drop_gradients(self._current_names)
        self.discard()

    def restart_count(self) -> None:
        """Count the passes of this step from 0."""
        for record in self.records:
            record.passes = 0

    def discard(self) -> None:
        """Restart the step, since the gradients are about to be zeroed."""
        raise NotImplementedError

    def records_of(self, parameters: Iterable[Tensor]) -> list[GradientRecord]:
        """Return the records of those parameters that are watched."""
        records = map(self._record_of.get, map(id, parameters)) if self.has_peers else ()
        return [record for record in records if record is not None]

    def watch_clipping(self, records: list[GradientRecord]) -> ContextManager[None]:
        """Return the context in which one of PyTorch's functions clips these gradients."""
        return contextlib.nullcontext()

    def _notice_shutdown(self) -> None:
        if self._shutdowns != count_shutdowns():
            self._shutdowns, self._knows_peers = count_shutdowns(), False
            self._on_shutdown()

    def _on_shutdown(self) -> None:
        self.abandon()

    def _watch(self, names: dict[Tensor, str]) -> None:
        for each in self._current_names.keys() - names.keys():
            # The entry would keep the parameter alive.
            if self.names.get(each, "").startswith(_UNNAMED):
                del self.names[each]
        self._current_names = names
        self.names.update(names)
        known = self._record_of
        self._record_of = {
            id(p): known.get(id(p)) or GradientRecord(p, name) for p, name in names.items()
        }
        self.records = sorted(self._record_of.values(), key=lambda record: record.name)
        self._by_size = sorted(self.records, key=lambda record: record.parameter.numel())
        self._describe()
        _remove_hooks(self._hooks, kept=self.records if self.has_peers else ())
        for record in self.records:
            if self.has_peers and record not in self._hooks:
                self._hook(record)
        self._on_new_list([record for key, record in self._record_of.items() if key not in known])

    def _describe(self) -> None:
        forms = {}
        for record in self.records:
            parameter = record.parameter
            record.is_channels_last = is_channels_last(parameter)
            forms[record.name] = f"{parameter.dtype} of shape {list(parameter.shape)}"
        self._protocol.describe(forms, [record.is_channels_last for record in self.records])
        is_reduced = self.has_peers and self._watches_each_gradient
        self._memory.claim(self._current_names if is_reduced else (), self._most_gradient_bytes)

    def _hook(self, record: GradientRecord) -> None:
        parameter, weak_self = record.parameter, weakref.ref(self)
        graph_task = internals.current_graph_task
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return

        def before(_gradient: object) -> None:
            watcher = weak_self()
            if watcher is not None:
                if graph_task() != watcher._graph_task:
                    watcher._enter_pass(record)
                if record.is_sent or record.is_reduced:
                    watcher._before_adding_to_reduced(record)
                record.is_adopted = record.parameter.grad is None

        def before_first(_gradient: object) -> None:
            watcher = weak_self()
            if watcher is not None and graph_task() != watcher._graph_task:
                watcher._enter_pass(record)

        def after(*_: object) -> None:
            watcher = weak_self()
            if watcher is not None:
                watcher._on_gradient(record)

        # A hook cannot be added to a frozen parameter, which may be unfrozen at any time. So
        # unfreeze it briefly; the hook stays.
        is_frozen = not parameter.requires_grad
        if is_frozen and (parameter.is_inference() or not parameter.is_leaf):
            return
        parameter.requires_grad_(True)
        if self._watches_each_gradient:
            hooks = parameter.register_hook(before), internals.after_accumulation(parameter, after)
            self._hooks[record] = list(hooks)
        else:
            self._hooks[record] = [parameter.register_hook(before_first)]
        parameter.requires_grad_(not is_frozen)

    def _is_in_pass(self) -> bool:
        return self._end_of_pass() is not None

    @eager
    def _enter_pass(self, first: GradientRecord) -> None:
        with self._lock:
            end = self._end_of_pass()
            if end is None:
                self._begin_pass(first)
                self._has_just_joined = False

                def end() -> None:
                    if self._end_of_pass is weak_end:
                        self._leave_pass()
                        self._protocol.threads.add(threading.get_ident())
                        self._end_pass()

                self._end_of_pass = weak_end = weakref.ref(end)
            self._protocol.threads.add(threading.get_ident())
            self._graph_task = internals.current_graph_task()
            internals.after_backward(end)

    def _leave_pass(self) -> bool:
        """End the current pass. Return whether the caller is inside it, as a hook that steps is."""
        is_inside = self._is_in_pass() and internals.is_in_backward()
        self._end_of_pass, self._graph_task = lambda: None, None
        return is_inside

    def _serve_if_idle(self) -> None:
        if self._serves_in_pass or not self._is_in_pass():
            with torch.inference_mode(False):  # The reduced gradients are used after this wait.
                self._serve()

    def _count_drop(self) -> None:
        # Ranks call `join` at different points, so gradients from before a join do not count.
        self._protocol.dropped += not self._has_just_joined

    def _compare_replicas(self) -> None:
        """Run the replica check. All ranks must be at the same point of the same step."""
        # An optimizer like SAM has other methods in place of `step`, so count reductions too.
        self._reductions += 1
        step = self._protocol.applied or max(0, self._reductions - _REDUCTIONS_WITHOUT_STEP)
        if self._compared_step != step:
            self._compared_step = step
            self._replicas.compare(step, name=self._protocol.name)
            if not self._protocol.applied:
                self._measure_replicas(step)

    def _measure_replicas(self, step: int) -> None:
        if self.has_peers and (optimizer := self._optimizer()) is not None:
            self._replicas.measure(step, self._current_names, optimizer.param_groups)

    def _on_new_list(self, added: list[GradientRecord]) -> None:
        """Called when the list of parameters has changed."""

    def _begin_pass(self, first: GradientRecord) -> None:
        """Called when a pass, or `torch.autograd.grad`, reaches its first parameter."""

    def _before_adding_to_reduced(self, record: GradientRecord) -> None:
        """Called before autograd adds to a gradient that has already been sent."""

    def _on_gradient(self, record: GradientRecord) -> None:
        """Called after autograd has added to a gradient."""

    def _end_pass(self) -> None:
        """Called before `backward` returns."""

    def _after_step(self) -> None:
        """Called after a step has been taken."""

    def _serve(self) -> None:
        """Send a header on demand, from inside another collective."""


def share_overflow(overflows: Overflows, zero: Tensor, has_overflow: bool) -> Overflows:
    """Return the result that GradScaler must see on this rank, even if it has no gradient."""
    return {**overflows, zero.device: zero.new_full((), float(has_overflow))}


def _remove_hooks(
    hooks: dict[GradientRecord, list[RemovableHandle]], kept: Iterable[GradientRecord]
) -> None:
    for record in hooks.keys() - kept:
        for hook in hooks.pop(record):
            hook.remove()


@functools.lru_cache(maxsize=None)
def intercept_clipping() -> None:
    """From now on, run PyTorch's clipping functions inside every watcher's `watch_clipping`."""
    for name in "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_":
        if hasattr(nn.utils, name):
            _intercept(inspect.unwrap(getattr(nn.utils, name)))


def _intercept(function: Any) -> None:
    """Patch the function object itself, since the script may have imported it by name."""
    clip = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    clip.__kwdefaults__ = function.__kwdefaults__

    @eager
    def clip_watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        with contextlib.ExitStack() as stack:
            for watcher in live_watchers():
                if records := watcher.records_of(listed):
                    stack.enter_context(watcher.watch_clipping(records))
            return clip(listed, *args, **kwargs)

    def forward(*args: Any, _to: Callable[..., Any], **kwargs: Any) -> Any:
        return _to(*args, **kwargs)

    function.__code__, function.__defaults__ = forward.__code__, None
    function.__kwdefaults__ = {"_to": clip_watched}


def read_names(
    optimizer: Optimizer, named_parameters: Iterable[tuple[str, Tensor]] | None
) -> dict[Tensor, str]:
    """Check the user's names, which may also cover parameters that `optimizer` does not have."""
    if named_parameters is None:
        return {}
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must be a sequence of tuples (name, parameter), "
            "as model.named_parameters() gives"
        )
    repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]
    if repeated:
        raise ValueError(f"Names in named_parameters must be unique, but these repeat: {repeated}")

    names = {parameter: name for name, parameter in pairs}
    unnamed = [
        f"param_groups[{g}]['params'][{i}]"
        for g, group in enumerate(optimizer.param_groups)
        for i, parameter in enumerate(group["params"])
        if parameter not in names
    ]
    if unnamed:
        raise ValueError(
            f"These parameters of the optimizer were not named in named_parameters: "
            f"{', '.join(unnamed)}"
        )
    return names


def name_parameters(optimizer: Optimizer, known: Mapping[Tensor, str]) -> dict[Tensor, str]:
    """Return a name for each current parameter of `optimizer`: a known one, or its position."""
    return {
        parameter: known.get(parameter) or f"{_UNNAMED}.{g}.{i}"
        for g, group in enumerate(optimizer.param_groups)
        for i, parameter in enumerate(group["params"])
    }
