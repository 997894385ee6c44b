"""Runs the user's optimizer on tensors that stand in for its parameters."""

from __future__ import annotations

import collections
import contextlib
from typing import Any, Iterator, Mapping, MutableMapping, Sequence

from torch import Tensor
from torch.optim import Optimizer

from horovod.torch.optimizer_state import options_of


class Engine:
    """Lends the optimizer other parameters and their state for the length of each call.

    It is the user's own object, so a scheduler that was made on it sees every step. Between calls
    it has its own parameter groups, and of its state only what belongs to no parameter.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def step(
        self,
        groups: Sequence[dict[str, Any]],
        stand_ins: Mapping[Tensor, Tensor],
        state: MutableMapping[Tensor, Any],
    ) -> None:
        """Update the stand-ins by their `.grad`, and the `state` of the parameters behind them."""
        with self._bound(groups, stand_ins) as optimizer:
            optimizer.state.update(
                {stand_ins[each]: state[each] for each in stand_ins if each in state}
            )
            optimizer.step()
            state.update(self._state_behind(stand_ins))
            for group, bound in zip(groups, optimizer.param_groups):
                group.update(options_of(bound))  # Some optimizers count their steps there.

    def extras(self, groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Return what its `state_dict` holds for no parameter and no group, such as a count."""
        with self._bound(groups, {}) as optimizer:
            entries = type(optimizer).state_dict(optimizer)
        return {
            key: value
            for key, value in entries.items()
            if key != "param_groups" and (key != "state" or value)
        }

    def interpret(
        self,
        groups: Sequence[dict[str, Any]],
        stand_ins: Mapping[Tensor, Tensor],
        state_dict: dict[str, Any],
    ) -> tuple[list[dict[str, Any]], dict[Tensor, Any]]:
        """Load `state_dict`, and return the options and the parameters' state that result."""
        with self._bound(groups, stand_ins) as optimizer:
            try:
                type(optimizer).load_state_dict(optimizer, state_dict)
                options = list(map(options_of, optimizer.param_groups))
                expected = optimizer.defaults.keys() - {"differentiable"}  # Loading adds that one.
                missing = sorted({key for each in options for key in expected - each.keys()})
            except KeyError as error:
                missing = list(error.args)
            if missing:
                raise ValueError(
                    f"The state is not that of {type(optimizer).__name__}: it lacks {missing}"
                )
            return options, self._state_behind(stand_ins)

    @contextlib.contextmanager
    def _bound(
        self, groups: Sequence[dict[str, Any]], stand_ins: Mapping[Tensor, Tensor]
    ) -> Iterator[Optimizer]:
        optimizer = self.optimizer
        own_groups, state = optimizer.param_groups, optimizer.state
        optimizer.param_groups = [
            {**group, "params": [stand_ins[each] for each in group["params"] if each in stand_ins]}
            for group in groups
        ]
        optimizer.state = _without_parameters(state)
        try:
            yield optimizer
            state = _without_parameters(optimizer.state)
        finally:
            optimizer.param_groups, optimizer.state = own_groups, state

    def _state_behind(self, stand_ins: Mapping[Tensor, Tensor]) -> dict[Tensor, Any]:
        state = self.optimizer.state
        return {each: state[stand_in] for each, stand_in in stand_ins.items() if stand_in in state}


def _without_parameters(state: Mapping[Any, Any]) -> collections.defaultdict[Any, Any]:
    entries = {key: value for key, value in state.items() if not isinstance(key, Tensor)}
    return collections.defaultdict(dict, entries)
