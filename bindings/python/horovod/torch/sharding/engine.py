"""Runs the user's optimizer on shards, and checks that it treats each element independently.

A *stand-in* is the tensor that the optimizer sees in place of a parameter: this rank's shard.
"""

from __future__ import annotations

import collections
import contextlib
import copy
from typing import Any, Iterator, Mapping, MutableMapping, Sequence

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from horovod.torch.optimizer_state import options_of
from horovod.torch.sharding.pieces import Place
from horovod.torch.state_transfer import find

_KNOWN = {
    *(optim.ASGD, optim.Adadelta, optim.Adagrad, optim.Adam, optim.AdamW, optim.Adamax),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
}
_OBSTACLES = {
    "Adafactor": "it keeps statistics of whole rows and columns",
    "LBFGS": "it searches along the gradient of the whole model",
    "Muon": "it orthogonalizes whole matrices",
    "SparseAdam": "it needs sparse gradients",
}
_SHAPE = (7, 5)
_PARTS = 3
_STEPS = 6  # RAdam, for example, changes its rule in the sixth step.


class Engine:
    """Binds the user's optimizer to stand-ins and their state for the duration of each call.

    The optimizer is the user's own object, so a scheduler that was created on it sees every step.
    Between calls it has its own parameter groups, and only the state that belongs to no parameter.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    def step(
        self,
        groups: Sequence[dict[str, Any]],
        stand_ins: Mapping[Tensor, Tensor],
        state: MutableMapping[Tensor, Any],
    ) -> None:
        """Update the stand-ins from their `.grad`, and update their parameters' `state`."""
        with self._bound(groups, stand_ins) as optimizer:
            optimizer.state.update(
                {stand_ins[each]: state[each] for each in stand_ins if each in state}
            )
            optimizer.step()
            state.update(self._state_behind(stand_ins))
            for group, bound in zip(groups, optimizer.param_groups):
                group.update(options_of(bound))  # Some optimizers count their steps there.

    def extras(self, groups: Sequence[dict[str, Any]]) -> dict[str, Any]:
        """Return the entries of the `state_dict` that belong to no parameter and no group."""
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


def check_elementwise(optimizer: Optimizer, device: torch.device) -> None:
    """Raise ValueError unless `optimizer` gives the same result on shards as on whole tensors."""
    if type(optimizer) in _KNOWN:
        return
    named = (
        why for name, why in _OBSTACLES.items() if isinstance(optimizer, getattr(optim, name, ()))
    )
    if obstacle := next(named, "") or _find_obstacle_by_trial(optimizer, device):
        raise ValueError(
            f"{type(optimizer).__name__} cannot be sharded, since {obstacle}. "
            "Use hvd.DistributedOptimizer"
        )


def _find_obstacle_by_trial(optimizer: Optimizer, device: torch.device) -> str:
    generator = torch.Generator().manual_seed(0)
    # For each group, its weights and then their gradients.
    values = torch.randn(
        len(optimizer.param_groups), 1 + _STEPS, *_SHAPE, generator=generator, device="cpu"
    ).to(device)
    flat = values.flatten(2)
    shards = [Place(each, _PARTS).shard_of(flat.shape[2]) for each in range(_PARTS)]
    try:
        whole, state, extras = _train(optimizer, values, is_part=False)
        parts = torch.cat([_train(optimizer, flat[:, :, each], True)[0] for each in shards], 1)
    except Exception as error:
        return f"a trial on parts of a tensor raised {error!r}"
    for key, value in state.items():
        is_tensor = isinstance(value, Tensor)
        if (is_tensor and value.shape not in ((), _SHAPE)) or isinstance(value, (list, dict)):
            return f"its state '{key}' is neither one number nor one for each element"
    if any(each.numel() > 1 for _, each in find(extras, torch.is_tensor)):
        return "its state_dict has whole tensors outside the state of the parameters"
    if not torch.allclose(parts, whole.flatten(1), rtol=1e-4, atol=1e-6):
        return "in a trial it treated parts of a tensor differently from the whole"
    return ""


def _train(
    optimizer: Optimizer, values: Tensor, is_part: bool
) -> tuple[Tensor, dict[str, Any], dict[str, Any]]:
    """Train a copy of `optimizer`, and return the weights, samples of its state, and its extras."""
    twin = object.__new__(type(optimizer))  # Skip the constructor, whose arguments we cannot know.
    for name, value in vars(optimizer).items():
        # Skip methods on the instance, as a scheduler sets them. They are bound to the original.
        if name not in ("param_groups", "state", "step", "state_dict", "load_state_dict"):
            vars(twin)[name] = type(value)() if name.endswith("_hooks") else copy.deepcopy(value)
    shared = {key: each for key, each in optimizer.state.items() if not isinstance(key, Tensor)}
    vars(twin).update(param_groups=[], state=copy.deepcopy(shared))
    engine = Engine(twin)
    weights = [each[0].clone().requires_grad_() for each in values]
    # Use a fixed rate. A warm-up may have set it to 0, which would hide any difference.
    groups = [
        {**copy.deepcopy(options_of(group)), "lr": 0.05, "params": [each]}
        for group, each in zip(optimizer.param_groups, weights)
    ]
    state: dict[Tensor, Any] = {}
    for step in range(1, 1 + _STEPS):
        # As in training, each step sees a shard through a new tensor.
        stand_ins = {each: each.detach().requires_grad_() if is_part else each for each in weights}
        for each, history in zip(weights, values):
            stand_ins[each].grad = history[step].clone()
        engine.step(groups, stand_ins, state)
    samples = {key: value for entries in state.values() for key, value in entries.items()}
    return torch.stack(weights).detach(), samples, engine.extras(groups)
