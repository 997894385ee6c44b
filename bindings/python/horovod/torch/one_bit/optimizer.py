"""The base class of 1-bit Adam and 1-bit LAMB: state, checkpoints and the step.

A parameter first has a warm-up with exact gradients. After that, the ranks exchange only compressed
momentum.
"""

from __future__ import annotations

import contextlib
import math
import numbers
import warnings
import zlib
from typing import Any, Callable, ClassVar, ContextManager, Iterable, Mapping, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank
from horovod.common.life_cycle import is_initialized
from horovod.common.process_sets import ProcessSet
from horovod.torch.compiling import eager
from horovod.torch.gradients.local import LocalGradients
from horovod.torch.gradients.record import is_placeholder
from horovod.torch.gradients.watcher import Overflows
from horovod.torch.one_bit import checkpoint, kernels
from horovod.torch.one_bit.checkpoint import is_compressing
from horovod.torch.one_bit.exchange import (
    PROGRESS_DIFFERS,
    Exchange,
    Peers,
    Place,
    gather_errors,
    no_errors,
    only,
    scatter_errors,
)
from horovod.torch.one_bit.kernels import sum_of_squares
from horovod.torch.one_bit.weights import check_separate, read_weights, updating_weights
from horovod.torch.optimizer_state import broadcast_plain_state

_LARGEST_FLOAT = torch.finfo(torch.float32).max
_DTYPES = torch.float32, torch.bfloat16, torch.float16
_SMALLEST_EPS = 1e-30  # Its reciprocal must fit float32.


class _StatefulOptimizer(Optimizer):
    """Saves, loads and broadcasts the state.

    `state` is the same on all ranks. The error buffers differ, and are kept outside it.
    """

    _format: ClassVar[checkpoint.Format]

    def __init__(self, params: Any, defaults: dict[str, Any], process_set: ProcessSet) -> None:
        if not isinstance(process_set, ProcessSet):
            raise TypeError(f"process_set must be a ProcessSet, not {type(process_set).__name__}")
        self.process_set = process_set
        self._errors = no_errors()
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters like the base class. They start their own warm-up."""
        super().add_param_group(param_group)
        try:
            _check_options(self.param_groups[-1], self.defaults)
            for parameter in self.param_groups[-1]["params"]:
                if parameter.requires_grad:
                    _check_parameter(parameter)
        except ValueError:
            self.param_groups.pop()
            raise

    @eager
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather all error buffers on one rank, so that its `state_dict` is complete.

        Every member of the process set calls this. The result holds until the next step.

        Args:
            to: The member that gathers, as numbered in the whole job.
        """
        peers = Peers(self.process_set)
        if self.process_set.included() and to not in (self.process_set.ranks or ()):
            raise ValueError(f"to={to!r} is none of the ranks {self.process_set.ranks}")
        peers.check_progress(self._progress())
        self._errors = gather_errors(self._errors, self._compressed_counts(), peers, to)

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Return the state, with the error buffers that this rank has. It does not communicate."""
        errors, counts = self._errors, self._compressed_counts()
        shares = {at: errors.share_for(Place(at, errors.members), counts) for at in errors.shares}
        header = checkpoint.write(self._format, errors._replace(shares=shares))
        return {**super().state_dict(), checkpoint.KEY: header}

    @eager
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict that any rank of a job of any size wrote. It does not communicate.

        Raises:
            ValueError: The state dict is damaged, or of another optimizer. Nothing has changed.
        """
        try:
            states, errors = checkpoint.read(self._format, state_dict, self.param_groups)
            for group in state_dict["param_groups"]:
                _check_options(group, self.defaults)
        except ValueError as error:
            raise ValueError(
                f"{self._format.algorithm} cannot load this state dict: {error}"
            ) from None
        # Load only the groups this way. The base class would cast the state to its parameter's type
        # and device.
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        parameters = self._parameters()
        self.state.update({parameters[index]: state for index, state in states.items()})
        self._errors = errors

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "process_set": self.process_set, "_errors": self._errors}

    def _broadcast_state(self, root_rank: int) -> None:
        """Do the work of `broadcast_optimizer_state`."""
        before, errors = self._fingerprint(), self._errors
        self._errors = no_errors()  # The errors are sent separately below, to each rank its own.
        try:
            broadcast_plain_state(self, root_rank)
        finally:
            self._errors = errors
        if rank() != root_rank and self._fingerprint() != before:
            self._errors = no_errors()  # This rank's errors belong to another point of training.
        place = Peers(self.process_set).place
        self._errors = scatter_errors(self._errors, self._compressed_counts(), place, root_rank)

    def _parameters(self) -> list[Tensor]:
        return [each for group in self.__dict__["param_groups"] for each in group["params"]]

    def _compressed_counts(self) -> dict[int, int]:
        return {
            index: each.numel()
            for index, each in enumerate(self._parameters())
            if is_compressing(self.state.get(each, {}))
        }

    def _progress(self) -> list[tuple[int, ...]]:
        """Return everything that determines which operations the next step runs."""
        return [
            (each.numel(), group["warmup_steps"], state.get("step", 0), is_compressing(state))
            for group in self.__dict__["param_groups"]
            for each in group["params"]
            for state in [self.state.get(each, {})]
        ]

    def _fingerprint(self) -> list[tuple[int, float]]:
        states = filter(is_compressing, (self.state.get(each, {}) for each in self._parameters()))
        return [(state["step"], sum_of_squares(state["momentum"].cpu())) for state in states]


class Update(NamedTuple):
    """A parameter that takes part in a step."""

    parameter: Tensor
    group: dict[str, Any]
    state: dict[str, Any]
    gradient: Tensor  # This rank's local gradient.

    @property
    def betas(self) -> kernels.Betas:
        """The group's betas as floats. The group may hold them as tensors."""
        return float(self.group["betas"][0]), float(self.group["betas"][1])

    @property
    def bias_correction(self) -> float:
        """The factor by which the momentum is too small, since it started at zero."""
        return 1 - kernels.power(self.betas[0], self.state["step"])


class OneBitOptimizer(_StatefulOptimizer):
    """Does the communication of a step. A subclass defines the weight update of each stage."""

    is_distributed = True

    def __init__(self, params: Any, defaults: dict[str, Any], process_set: ProcessSet) -> None:
        super().__init__(params, defaults, process_set)
        self._gradients = LocalGradients(self, {}, process_set)
        self._gradients.attach()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_gradients" not in vars(self):  # This is a copy, or was unpickled.
            self._gradients = LocalGradients(self, {}, self.process_set)
            self._gradients.attach()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters like the base class, and watch their gradients too."""
        super().add_param_group(param_group)
        if "_gradients" in vars(self) and is_initialized():
            self._gradients.refresh()

    @eager
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Reset the gradients like the base class. All ranks must drop the same steps."""
        if is_initialized():
            self._gradients.discard()
        super().zero_grad(*args, **kwargs)

    def synchronize(self) -> None:
        """Do nothing: each `.grad` stays local. It exists for scripts that clip gradients."""

    def skip_synchronize(self) -> ContextManager[None]:
        """Return a context that does nothing. It exists for scripts that clip gradients."""
        return contextlib.nullcontext()

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient on any rank. All ranks call this together.

        If any rank's gradients are not finite, all ranks warn and skip the step.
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
        has_overflow, records, is_in_step = self._gradients.agree(
            not is_finite, own, zlib.crc32(progress)
        )
        if not is_in_step:
            raise PermanentHorovodInternalError(PROGRESS_DIFFERS)
        if has_overflow:
            warnings.warn(
                f"{self._format.algorithm} skipped a step, since the norm of a gradient on "
                f"{'another' if is_finite else 'this'} rank is not finite",
                RuntimeWarning,
                stacklevel=4,
            )
            return {}
        updates, used = {}, {id(record.parameter) for record in records}
        for index, (parameter, group) in enumerate(entries):
            if id(parameter) in used:
                _check_parameter(parameter)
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
        # This also adapts to a change of the job's size, and frees other ranks' buffers.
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
                # Clip to Adam's step for a first gradient. With a variance frozen near 0 the step
                # would be unbounded.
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
    """Return a state entry, moved back to the CPU if a framework has moved it to a GPU."""
    tensor: Tensor = state[key].cpu()
    state[key] = tensor
    return tensor


def _is_number(value: Any, least: float = 0, limit: float = math.inf) -> bool:
    is_scalar = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, numbers.Real)
    return is_scalar and least <= float(value) < limit


def _is_fraction(value: Any) -> bool:
    return _is_number(value, limit=1)


def _is_pair(value: Any, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, (tuple, list)) and len(value) == 2 and all(map(is_valid, value))


def _is_range(value: Any) -> bool:
    return _is_pair(value, _is_number) and bool(0 < value[0] <= value[1])


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "lr": (_is_number, "a number of at least 0"),
    "betas": (lambda value: _is_pair(value, _is_fraction), "two numbers in [0, 1)"),
    "eps": (lambda value: _is_number(value, _SMALLEST_EPS), f"at least {_SMALLEST_EPS}"),
    "weight_decay": (_is_number, "a number of at least 0"),
    "warmup_steps": (lambda value: type(value) is int and value > 0, "an int of at least 1"),
    "decoupled_weight_decay": (lambda value: isinstance(value, bool), "True or False"),
    "trust_bounds": (_is_range, "two numbers, with 0 < least <= greatest"),
    "trust_beta": (_is_fraction, "a number in [0, 1)"),
    "ratio_bounds": (_is_range, "two numbers, with 0 < least <= greatest"),
    "ratio_change": (_is_fraction, "a number in [0, 1)"),
}


def _check_options(group: Mapping[str, Any], names: Iterable[str]) -> None:
    """Raise ValueError unless the group has a valid value for each of these options."""
    for name in filter(_RULES.__contains__, names):
        is_valid, wanted = _RULES[name]
        if not is_valid(group.get(name)):
            raise ValueError(f"{name} must be {wanted}, not {group.get(name)!r}")


def _check_parameter(parameter: Tensor) -> None:
    """Raise ValueError for a parameter that float32 arithmetic cannot update correctly."""
    if parameter.dtype not in _DTYPES or parameter.layout is not torch.strided:
        raise ValueError(
            "A 1-bit optimizer trains dense parameters of float32, bfloat16 or float16, not one "
            f"of {parameter.dtype} with the layout {parameter.layout}"
        )
