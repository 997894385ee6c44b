"""The step that 1-bit Adam and 1-bit LAMB share: a warm-up, and then compressed momentum."""

from __future__ import annotations

import contextlib
import math
import warnings
import zlib
from typing import Any, Callable, ContextManager, NamedTuple

import torch
from torch import Tensor

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.life_cycle import is_initialized
from horovod.common.process_sets import ProcessSet
from horovod.torch.compiling import eager
from horovod.torch.gradients.local import LocalGradients
from horovod.torch.gradients.placeholders import is_placeholder
from horovod.torch.gradients.watcher import Overflows
from horovod.torch.one_bit import kernels
from horovod.torch.one_bit.checkpoint import is_compressing
from horovod.torch.one_bit.error_buffers import only
from horovod.torch.one_bit.exchange import Exchange
from horovod.torch.one_bit.options import check_parameter
from horovod.torch.one_bit.peers import PROGRESS_DIFFERS, Peers
from horovod.torch.one_bit.stateful import StatefulOptimizer
from horovod.torch.one_bit.weights import check_separate, read_weights, updating_weights

_LARGEST_FLOAT = torch.finfo(torch.float32).max


class Update(NamedTuple):
    """A parameter that takes part in a step."""

    parameter: Tensor
    group: dict[str, Any]
    state: dict[str, Any]
    gradient: Tensor  # This rank's own.

    @property
    def betas(self) -> kernels.Betas:
        """The group's, which may be tensors there."""
        return float(self.group["betas"][0]), float(self.group["betas"][1])

    @property
    def bias_correction(self) -> float:
        """What the momentum is too small by, since it began at zero."""
        return 1 - kernels.power(self.betas[0], self.state["step"])


class OneBitOptimizer(StatefulOptimizer):
    """Does the communication. A subclass says how the weights move in each stage."""

    is_distributed = True

    def __init__(self, params: Any, defaults: dict[str, Any], process_set: ProcessSet) -> None:
        super().__init__(params, defaults, process_set)
        self._gradients = LocalGradients(self, {}, process_set)
        self._gradients.attach()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_gradients" not in vars(self):  # This is a copy.
            self._gradients = LocalGradients(self, {}, self.process_set)
            self._gradients.attach()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters like the base class, and watch their gradients too."""
        super().add_param_group(param_group)
        if "_gradients" in vars(self) and is_initialized():
            self._gradients.cover()

    @eager
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Reset the gradients like the base class. All ranks must drop the same steps."""
        if is_initialized():
            self._gradients.discard()
        super().zero_grad(*args, **kwargs)

    def synchronize(self) -> None:
        """Do nothing: each `.grad` stays this rank's own. For scripts that clip gradients."""

    def skip_synchronize(self) -> ContextManager[None]:
        """Return a context that does nothing, for the same scripts."""
        return contextlib.nullcontext()

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient on any rank. All ranks call this together.

        If some rank's gradients are not finite, all warn and change nothing.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        peers = Peers(self.process_set)
        with torch.no_grad():
            updates = self._agree_on_updates()
            compressed = {at: each for at, each in updates.items() if is_compressing(each.state)}
            self._warm_up([each for at, each in updates.items() if at not in compressed], peers)
            self._compress(compressed, peers)
        self._gradients.note_step()
        return loss

    def _decay_in_gradient(self, group: dict[str, Any]) -> float:
        """Return the multiple of the weights that is added to their gradient."""
        return 0.0

    def _move_exactly(self, update: Update, weights: Tensor, direction: Tensor) -> None:
        """Take a step of the warm-up. `direction` is Adam's, and may be overwritten."""
        raise NotImplementedError

    def _end_warm_up(self, update: Update) -> None:
        """Add to the state what the second stage needs."""

    def _move_by_packets(self, update: Update, weights: Tensor, packets: Tensor) -> None:
        """Take a step of the second stage. `packets` hold the new momentum."""
        raise NotImplementedError

    def _agree_on_updates(self) -> dict[int, Update]:
        entries = [(each, group) for group in self.param_groups for each in group["params"]]
        gradients = {
            index: self._gradient_of(*entry)
            for index, entry in enumerate(entries)
            if entry[0].grad is not None
            and entry[0].numel() > 0
            and not is_placeholder(entry[0].grad)
        }
        # Their squares must be finite too, or the variance would not be.
        is_finite = all(each.dot(each).item() <= _LARGEST_FLOAT for each in gradients.values())
        own, progress = {id(entries[at][0]) for at in gradients}, repr(self._progress()).encode()
        has_overflow, slots, is_level = self._gradients.agree(
            not is_finite, own, zlib.crc32(progress)
        )
        if not is_level:
            raise PermanentHorovodInternalError(PROGRESS_DIFFERS)
        if has_overflow:
            warnings.warn(
                f"{self._format.algorithm} skipped a step, since the norm of a gradient on "
                f"{'another' if is_finite else 'this'} rank is not finite",
                RuntimeWarning,
                stacklevel=4,
            )
            return {}
        updates, used = {}, {id(slot.parameter) for slot in slots}
        for index, (parameter, group) in enumerate(entries):
            if id(parameter) in used:
                check_parameter(parameter)
                if index not in gradients:
                    gradients[index] = self._gradient_of(parameter, group)
                updates[index] = Update(parameter, group, self.state[parameter], gradients[index])
        check_separate(each.parameter for each in updates.values())
        return updates

    def _gradient_of(self, parameter: Tensor, group: dict[str, Any]) -> Tensor:
        if parameter.grad is None:
            gradient = kernels.new_floats(parameter.numel())
        else:
            gradient = kernels.as_floats(parameter.grad)
        if decay := self._decay_in_gradient(group):
            return gradient.add(read_weights(parameter, self.state.get(parameter, {})), alpha=decay)
        return gradient

    def _warm_up(self, updates: list[Update], peers: Peers) -> None:
        for update, gradient in zip(updates, peers.average([each.gradient for each in updates])):
            state, eps = update.state, float(update.group["eps"])
            for key in ("exp_avg", "exp_avg_sq"):
                state[key] = on_host(state, key) if key in state else torch.zeros_like(gradient)
            state["step"] = state.get("step", 0) + 1
            preconditioner = kernels.update_moments(
                gradient, state["exp_avg"], state["exp_avg_sq"], update.betas, state["step"], eps
            )
            momentum = state["exp_avg"] * preconditioner
            with updating_weights(update.parameter, state) as weights:
                self._move_exactly(update, weights, momentum * (1 / update.bias_correction))
            if state["step"] >= update.group["warmup_steps"]:
                del state["exp_avg"], state["exp_avg_sq"]
                state.update(momentum=momentum, preconditioner=preconditioner)
                self._end_warm_up(update)

    def _compress(self, updates: dict[int, Update], peers: Peers) -> None:
        # This also follows a change of the job's size, and frees other ranks' buffers.
        errors = self._errors.share_for(peers.place, self._compressed_counts())
        self._errors = only(peers.place, errors)
        if not updates:
            return
        exchange = Exchange(peers, {at: len(each.gradient) for at, each in updates.items()})
        for index, update in updates.items():
            beta1, beta2 = update.betas
            kernels.pack(
                update.gradient,
                on_host(update.state, "preconditioner"),
                on_host(update.state, "momentum"),
                errors[index].worker,
                exchange.packets[index],
                beta1,
                # Adam's step for a first gradient. A variance frozen near 0 would allow any.
                bound=max(1.0, (1 - beta1) / math.sqrt(1 - beta2)),
            )
        exchange.run(errors)
        for index, update in updates.items():
            update.state["step"] += 1
            with updating_weights(update.parameter, update.state) as weights:
                self._move_by_packets(update, weights, exchange.packets[index])

    def _horovod_unscale(self, look: Callable[[object], Overflows], zero: Tensor) -> Overflows:
        return self._gradients.unscale(lambda: look(self), zero)


def on_host(state: dict[str, Any], key: str) -> Tensor:
    """Return an entry, and undo it if a framework has moved it to the parameter's device."""
    tensor: Tensor = state[key].cpu()
    state[key] = tensor
    return tensor
