"""The state of a PyTorch script, and a handler for each kind of object that is updated in place."""

from __future__ import annotations

import copy
from typing import Any, Callable, Iterable, Tuple

from torch import nn
from torch.optim import Optimizer

from horovod.common.elastic import ObjectState
from horovod.common.gpus import confirm_gpu_results
from horovod.common.layout import rank
from horovod.common.objects import broadcast_object
from horovod.torch.elastic.handler import StateHandler
from horovod.torch.elastic.sampler import ElasticSampler
from horovod.torch.elastic.sharded import ShardedOptimizerHandler
from horovod.torch.gradients.ownership import drop_gradients
from horovod.torch.model_state import broadcast_parameters
from horovod.torch.optimizer_state import broadcast_optimizer_state
from horovod.torch.sharding.base import ShardedBase


class StateDictHandler(StateHandler):
    """For anything with `state_dict` and `load_state_dict`, such as a scheduler or a GradScaler."""

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._snapshot = copy.deepcopy(value.state_dict())

    def save(self) -> None:
        """Copy the state dict."""
        self._snapshot = copy.deepcopy(self.value.state_dict())

    def restore(self) -> None:
        """Load the snapshot."""
        # A copy, since an optimizer adopts the tensors that it is given, and then updates them.
        self.value.load_state_dict(copy.deepcopy(self._snapshot))

    def sync(self) -> None:
        """Load rank 0's state dict."""
        self.value.load_state_dict(broadcast_object(self.value.state_dict(), name="state_dict"))


class ModelStateHandler(StateDictHandler):
    """For a module's parameters and buffers."""

    def sync(self) -> None:
        """Broadcast the tensors in place."""
        entries = self.value.state_dict()
        broadcast_parameters(entries, root_rank=0)
        self.value.load_state_dict(entries)  # For extra state, and entries that are copies.


class OptimizerStateHandler(StateDictHandler):
    """For an optimizer's state and options."""

    def sync(self) -> None:
        """Broadcast the tensors in place."""
        groups = self.value.param_groups
        unused = [each for group in groups for each in group["params"] if each.grad is None]
        broadcast_optimizer_state(self.value, root_rank=0)
        for parameter in unused:  # Dense zeros would make the next sparse gradient dense.
            parameter.grad = None


class SamplerStateHandler(StateDictHandler):
    """For an ElasticSampler's progress."""


_Entry = Tuple[type, Callable[[Any], StateHandler]]

_registry: list[_Entry] = [
    (nn.Module, ModelStateHandler),
    (Optimizer, OptimizerStateHandler),
    (ElasticSampler, SamplerStateHandler),
]


def get_handler_registry() -> list[_Entry]:
    """Return the pairs of a type and its handler class. The first that matches a value wins."""
    return _registry


def set_handler_registry(registry: Iterable[_Entry]) -> None:
    """Replace the pairs, for the states that are made from now on."""
    global _registry  # noqa: PLW0603
    _registry = list(registry)


class TorchState(ObjectState):
    """What a PyTorch script needs to go on training. Every argument becomes an attribute.

    Modules, optimizers, `ElasticSampler`s and other objects that have `state_dict` and
    `load_state_dict` are updated in place. Other values are replaced, so reach them through the
    state. The first snapshot is taken here.
    """

    def __init__(
        self, model: nn.Module | None = None, optimizer: Optimizer | None = None, **kwargs: Any
    ) -> None:
        values = {"model": model, "optimizer": optimizer, **kwargs}
        handlers = {name: each for name in values if (each := _handler_for(values[name]))}
        plain = {name: value for name, value in values.items() if name not in handlers}
        super().__init__(broadcast_object, rank, **plain)
        self._adopt({name: values[name] for name in handlers})
        self._handlers = handlers
        for handler in handlers.values():
            if not isinstance(handler, StateDictHandler):  # Those have their snapshot already.
                handler.save()

    def save(self) -> None:
        """Take a snapshot. With a ShardedOptimizer, every rank must call it."""
        # First all that can fail, so that the snapshot is never partly new.
        for handler in self._sharded_handlers():
            handler.spread(is_settled=True)
        super().save()

    def restore(self) -> None:
        """Go back to the snapshot."""
        for handler in self._handlers.values():
            handler.restore()
        super().restore()

    def on_reset(self) -> None:
        """Drop what a failed step has left and share out the samplers anew; then as in `State`."""
        for handler in self._handlers.values():
            _start_afresh(handler.value)
        super().on_reset()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_handlers", ()):
            confirm_gpu_results()
            self._handlers[name].set_value(value)
        super().__setattr__(name, value)

    def _take_snapshot(self) -> None:
        for handler in self._handlers.values():
            handler.save()
        super()._take_snapshot()

    def _receive_values(self) -> None:
        for handler in self._handlers.values():
            handler.sync()
        super()._receive_values()
        for handler in self._sharded_handlers():
            handler.spread(is_settled=False)

    def _hand_over(self, are_hosts_leaving: bool) -> bool:
        for handler in self._sharded_handlers():
            handler.spread(is_settled=True, to_every_host=are_hosts_leaving)
        return bool(self._sharded_handlers())

    def _sharded_handlers(self) -> list[ShardedOptimizerHandler]:
        return [
            each for each in self._handlers.values() if isinstance(each, ShardedOptimizerHandler)
        ]


def _start_afresh(value: Any) -> None:
    """See to what no state dict holds."""
    if isinstance(value, ElasticSampler):
        value.reset()
    elif isinstance(value, nn.Module):
        drop_gradients(value.parameters())
    elif hasattr(value, "_per_optimizer_states"):  # A GradScaler that awaits its `update`.
        value._per_optimizer_states.clear()


def _handler_for(value: object) -> StateHandler | None:
    if isinstance(value, ShardedBase):  # No handler for optimizers at large could be right.
        return ShardedOptimizerHandler(value)
    for kind, make_handler in _registry:
        if isinstance(value, kind):
            return make_handler(value)
    # A deep copy of a scheduler would drive a copy of the optimizer.
    if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict"):
        return StateDictHandler(value)
    return None
