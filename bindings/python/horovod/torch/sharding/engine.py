"""Runs the user's optimizer on tensors that stand in for its parameters."""

from __future__ import annotations

import collections
from typing import Any, Mapping, MutableMapping, Sequence

from torch import Tensor
from torch.optim import Optimizer


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return all of a parameter group but its parameters."""
    return {key: value for key, value in group.items() if key != "params"}


class Engine:
    """An instance of the user's class, which has neither parameters nor state between calls."""

    def __init__(self, kind: type[Optimizer], attributes: Mapping[str, Any]) -> None:
        # No constructor runs, since we cannot know its arguments.
        self.optimizer = object.__new__(kind)
        vars(self.optimizer).update(attributes)
        vars(self.optimizer).pop("step", None)  # A scheduler's, which leads to the original.
        self._unbind()

    def step(
        self,
        groups: Sequence[dict[str, Any]],
        stand_ins: Mapping[Tensor, Tensor],
        state: MutableMapping[Tensor, Any],
    ) -> None:
        """Update the stand-ins by their `.grad`, and the `state` of the parameters behind them."""
        optimizer = self.optimizer
        self._bind(groups, stand_ins)
        optimizer.state.update(
            {stand_ins[each]: state[each] for each in stand_ins if each in state}
        )
        try:
            optimizer.step()
            state.update(self._state_behind(stand_ins))
            for group, bound in zip(groups, optimizer.param_groups):
                group.update(options_of(bound))  # Some optimizers count their steps there.
        finally:
            self._unbind()

    def interpret(
        self,
        groups: Sequence[dict[str, Any]],
        stand_ins: Mapping[Tensor, Tensor],
        state_dict: dict[str, Any],
    ) -> tuple[list[dict[str, Any]], dict[Tensor, Any]]:
        """Return the options and the state that the class makes of `state_dict`."""
        optimizer = self.optimizer
        self._bind(groups, stand_ins)
        try:
            try:
                optimizer.load_state_dict(state_dict)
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
        finally:
            self._unbind()

    def _bind(self, groups: Sequence[dict[str, Any]], stand_ins: Mapping[Tensor, Tensor]) -> None:
        self.optimizer.param_groups = [
            {**group, "params": [stand_ins[each] for each in group["params"] if each in stand_ins]}
            for group in groups
        ]

    def _unbind(self) -> None:
        self.optimizer.param_groups = []
        self.optimizer.state = collections.defaultdict(dict)

    def _state_behind(self, stand_ins: Mapping[Tensor, Tensor]) -> dict[Tensor, Any]:
        state = self.optimizer.state
        return {each: state[stand_in] for each, stand_in in stand_ins.items() if stand_in in state}
