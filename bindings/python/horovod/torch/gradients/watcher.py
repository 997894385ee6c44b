"""Follows the parameters and the backward passes of one optimizer, for every kind of wrapper.

Shows the optimizers the calls of PyTorch's clipping functions, where no tensor would.

That is so at stage 2, which has no `.grad`, and for gradients that the script itself has assigned.
Other scripts never have these functions wrapped.

Names an optimizer's parameters, so that ranks can match their gradients in any order.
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
from horovod.torch.gradients.slot import Slot, drop_gradients, is_channels_last
from horovod.torch.replicas import ReplicaCheck

# What GradScaler finds: for each device, a tensor that is not zero if a gradient is not finite.
Overflows = Dict[Any, Tensor]

# After so many reductions with no call of `step`, the replica check counts those instead.
_REDUCTIONS_WITHOUT_STEP = 20

_live: weakref.WeakSet[GradientWatcher] = weakref.WeakSet()
_UNNAMED = "allreduce.noname"


def live_watchers() -> list[GradientWatcher]:
    """Return those of all optimizers of this process."""
    return list(_live)


class GradientWatcher:
    """A subclass says what happens to the gradients. The hooks go away with the watcher.

    Attributes:
        names: Those that the script has given, and one for each parameter that was added since.
        slots: One for each parameter that the optimizer has now, in the order of their names.
        has_peers: False where the optimizer steps alone, and nothing is watched.
    """

    _watches_alone = False  # Also in a job of one rank.
    _serves_in_pass = False  # Also from a collective inside its own backward pass.
    _watches_each_gradient = True  # Or else only where a pass begins and ends.

    def __init__(
        self, optimizer: Optimizer, names: dict[Tensor, str], process_set: ProcessSet, passes: int
    ) -> None:
        self.names, self.process_set, self.passes_per_step = names, process_set, passes
        self.slots: list[Slot] = []
        self.has_peers = False
        self._optimizer = weakref.ref(optimizer)
        self._current_names = name_parameters(optimizer, names)
        label = min(self._current_names.values(), default="")
        self._protocol = StepProtocol(process_set, label, self._serve_if_idle)
        self._replicas = ReplicaCheck(process_set)
        self._compared_step, self._reductions, self._has_just_joined = -1, 0, False
        self._shutdowns = count_shutdowns()
        self._knows_peers = False
        self._covered_ids: list[list[int]] | None = None
        self._slot_of: dict[int, Slot] = {}  # By the id of the parameter.
        self._by_size: list[Slot] = []
        self._hooks: dict[Slot, list[RemovableHandle]] = {}
        self._lock = threading.RLock()  # Autograd has a thread for each device.
        # Only autograd holds the callback that ends a pass, so a pass that raises drops it.
        self._end_of_pass: Callable[[], Callable[[], None] | None] = lambda: None
        self._graph_task: object = None
        weakref.finalize(self, _remove_hooks, self._hooks, ())
        internals.intercept_grad_scaler()
        _live.add(self)

    def attach(self) -> None:
        """Start watching. An optimizer may be unpickled with no job, and then starts later."""
        if is_initialized():
            self.cover()

    def cover(self) -> None:
        """Catch up with changes of the job, and of the optimizer's parameters."""
        self._heed_shutdown()
        if not self._knows_peers and (is_initialized() or self._covered_ids is None):
            # A job of one rank has nothing to reduce, unless it can grow.
            may_have_peers = size() > 1 or is_elastic() or self._watches_alone
            self.has_peers = may_have_peers and bool(self.process_set.included())
            self._knows_peers, self._covered_ids = True, []
        if self._protocol.catch_up():
            self._replicas = ReplicaCheck(self.process_set)
            self._compared_step, self._reductions, self._has_just_joined = -1, 0, True
            self._covered_ids = []
        optimizer = self._optimizer()
        if optimizer is None:
            return
        # The slots hold the parameters, so no id is used again meanwhile.
        ids = [list(map(id, group["params"])) for group in optimizer.param_groups]
        if ids != self._covered_ids:
            self._covered_ids = ids
            self._watch(name_parameters(optimizer, self.names))

    def enter(self) -> None:
        """Begin any call that the script makes on the optimizer."""
        self._protocol.threads = {threading.get_ident()}
        self.cover()

    @eager
    def note_step(self) -> None:
        """Count a step that has been taken, and show the weights to the replica check."""
        self._measure_replicas(self._protocol.applied)
        self._protocol.note_applied()
        self._after_step()

    def abandon(self) -> None:
        """Forget the present step without a word to the other ranks, since the job is ending."""
        self._leave_pass()

    def start_afresh(self) -> None:
        """After an elastic reset, be like the optimizer of a worker that has just started."""
        self.cover()
        drop_gradients(self._current_names)
        self.discard()

    def restart_count(self) -> None:
        """Count the passes of this step from 0."""
        for slot in self.slots:
            slot.passes = 0

    def discard(self) -> None:
        """Begin the step anew, since the gradients are about to be zeroed."""
        raise NotImplementedError

    def slots_of(self, parameters: Iterable[Tensor]) -> list[Slot]:
        """Return the slots of those that are watched."""
        slots = map(self._slot_of.get, map(id, parameters)) if self.has_peers else ()
        return [slot for slot in slots if slot is not None]

    def watch_clipping(self, slots: list[Slot]) -> ContextManager[None]:
        """Return the context in which one of PyTorch's functions clips these gradients."""
        return contextlib.nullcontext()

    def _heed_shutdown(self) -> None:
        if self._shutdowns != count_shutdowns():
            self._shutdowns, self._knows_peers = count_shutdowns(), False
            self._on_shutdown()

    def _on_shutdown(self) -> None:
        self.abandon()

    def _watch(self, names: dict[Tensor, str]) -> None:
        for each in self._current_names.keys() - names.keys():
            if self.names.get(each, "").startswith(_UNNAMED):  # It would keep the parameter alive.
                del self.names[each]
        self._current_names = names
        self.names.update(names)
        known = self._slot_of
        self._slot_of = {id(p): known.get(id(p)) or Slot(p, name) for p, name in names.items()}
        self.slots = sorted(self._slot_of.values(), key=lambda slot: slot.name)
        self._by_size = sorted(self.slots, key=lambda slot: slot.parameter.numel())
        self._describe()
        _remove_hooks(self._hooks, kept=self.slots if self.has_peers else ())
        for slot in self.slots:
            if self.has_peers and slot not in self._hooks:
                self._hook(slot)
        self._on_new_list([slot for key, slot in self._slot_of.items() if key not in known])

    def _describe(self) -> None:
        forms = {}
        for slot in self.slots:
            slot.is_channels_last = is_channels_last(slot.parameter)
            forms[slot.name] = f"{slot.parameter.dtype} of shape {list(slot.parameter.shape)}"
        self._protocol.describe(forms, [slot.is_channels_last for slot in self.slots])

    def _hook(self, slot: Slot) -> None:
        parameter, weak_self = slot.parameter, weakref.ref(self)
        graph_task = internals.current_graph_task
        if not (parameter.is_floating_point() or parameter.is_complex()):
            return

        def before(_gradient: object) -> None:
            watcher = weak_self()
            if watcher is not None:
                if graph_task() != watcher._graph_task:
                    watcher._enter_pass(slot)
                if slot.is_sent or slot.is_reduced:
                    watcher._before_adding_to_reduced(slot)
                slot.is_adopted = slot.parameter.grad is None

        def before_first(_gradient: object) -> None:
            watcher = weak_self()
            if watcher is not None and graph_task() != watcher._graph_task:
                watcher._enter_pass(slot)

        def after(*_: object) -> None:
            watcher = weak_self()
            if watcher is not None:
                watcher._on_gradient(slot)

        # A frozen parameter takes no hooks, but keeps them, and may be unfrozen at any time.
        is_frozen = not parameter.requires_grad
        if is_frozen and (parameter.is_inference() or not parameter.is_leaf):
            return
        parameter.requires_grad_(True)
        if self._watches_each_gradient:
            hooks = parameter.register_hook(before), internals.after_accumulation(parameter, after)
            self._hooks[slot] = list(hooks)
        else:
            self._hooks[slot] = [parameter.register_hook(before_first)]
        parameter.requires_grad_(not is_frozen)

    def _is_in_pass(self) -> bool:
        return self._end_of_pass() is not None

    @eager
    def _enter_pass(self, first: Slot) -> None:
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
        """Return whether the caller is inside that pass, as a hook that takes a step is."""
        is_inside = self._is_in_pass() and internals.is_in_backward()
        self._end_of_pass, self._graph_task = lambda: None, None
        return is_inside

    def _serve_if_idle(self) -> None:
        if self._serves_in_pass or not self._is_in_pass():
            with torch.inference_mode(False):  # The gradients that arrive outlive the wait.
                self._serve()

    def _count_drop(self) -> None:
        # Ranks leave for `join` at different points, so what they had by then is not compared.
        self._protocol.dropped += not self._has_just_joined

    def _compare_replicas(self) -> None:
        """Call it where all ranks are known to be at the same point of the same step."""
        # A class like SAM has other methods in place of `step`.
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

    def _on_new_list(self, added: list[Slot]) -> None:
        """Adapt to another list of parameters."""

    def _begin_pass(self, first: Slot) -> None:
        """Run before a pass, or `torch.autograd.grad`, reaches the first parameter."""

    def _before_adding_to_reduced(self, slot: Slot) -> None:
        """Run before autograd adds to a gradient that has been sent to other ranks."""

    def _on_gradient(self, slot: Slot) -> None:
        """Run after autograd has added to a gradient."""

    def _end_pass(self) -> None:
        """Run before `backward` returns."""

    def _after_step(self) -> None:
        """Run when a step has been taken."""

    def _serve(self) -> None:
        """Take part in what the other ranks wait for, from inside another collective."""


def share_overflow(overflows: Overflows, zero: Tensor, has_overflow: bool) -> Overflows:
    """Return what GradScaler must find on this rank, even if it has no gradient."""
    return {**overflows, zero.device: zero.new_full((), float(has_overflow))}


def _remove_hooks(hooks: dict[Slot, list[RemovableHandle]], kept: Iterable[Slot]) -> None:
    for slot in hooks.keys() - kept:
        for hook in hooks.pop(slot):
            hook.remove()


@functools.lru_cache(maxsize=None)
def intercept_clipping() -> None:
    """From now on, run each call inside every watcher's `watch_clipping`."""
    for name in "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_":
        if hasattr(nn.utils, name):
            _intercept(inspect.unwrap(getattr(nn.utils, name)))


def _intercept(function: Any) -> None:
    """Change the function itself, since the script may have imported it by name."""
    clip = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    clip.__kwdefaults__ = function.__kwdefaults__

    @eager
    def clip_watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        with contextlib.ExitStack() as stack:
            for watcher in live_watchers():
                if slots := watcher.slots_of(listed):
                    stack.enter_context(watcher.watch_clipping(slots))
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
    """Return a name for each parameter that `optimizer` has now: a known one, or its position."""
    return {
        parameter: known.get(parameter) or f"{_UNNAMED}.{g}.{i}"
        for g, group in enumerate(optimizer.param_groups)
        for i, parameter in enumerate(group["params"])
    }
