"""The variables of a model and its optimizer that all ranks share, and their broadcast."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Sequence

from horovod._keras import host_arrays
from horovod._keras.backends import backend
from horovod._keras.layers import is_variable, name_of
from horovod._keras.optimizer import anatomy
from horovod._keras.optimizer.mixin import distribution_of
from horovod.common.agreement import on_any_rank
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.common.layout import rank, size
from horovod.common.objects import allgather_object, broadcast_object


def optimizers_in(optimizer: Any) -> list[Any]:
    """Return the Keras optimizers in a model's `optimizer`, which may be a list."""
    candidates = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
    return [each for each in candidates if anatomy.is_optimizer(each)]


def local_variables_of(optimizers: Iterable[Any]) -> list[Any]:
    """Return the variables that these optimizers do not reduce."""
    distributions = filter(None, map(distribution_of, optimizers))
    return [variable for each in distributions for variable in each.local_variables]


def shared_variables(
    variables: Iterable[Any], optimizers: Sequence[Any], local: Sequence[Any]
) -> list[Any]:
    """Return these variables and the optimizers', without what belongs to one rank alone."""
    listed, own = list(variables), list(local)
    for optimizer in optimizers:
        listed += anatomy.state_of(optimizer)
        own += anatomy.slots_of(optimizer, local)
        distribution = distribution_of(optimizer)
        if distribution is not None and distribution.accumulator is not None:
            listed.append(distribution.accumulator.counter)
            own += distribution.accumulator.sums
    # Keras 2 also counts the vocabulary of a lookup layer among the weights.
    by_key = {backend.key_of(each): each for each in listed if is_variable(each)}
    for variable in own:
        by_key.pop(backend.key_of(variable), None)
    return list(by_key.values())


def broadcast_variables(variables: Sequence[Any], root_rank: int) -> None:
    """Assign the root's values. They pass through the host, one at a time."""
    _check_alike(variables, root_rank)
    if size() == 1:
        return
    for variable in variables:
        (value,) = backend.read([variable])
        if host_arrays.can_travel(value):
            value = host_arrays.broadcast(value, root_rank, "variable")
        else:
            value = broadcast_object(value, root_rank, "keras.variable")
        if rank() != root_rank:
            backend.write([variable], [value])


def _check_alike(variables: Sequence[Any], root_rank: int) -> None:
    kinds = [f"{tuple(each.shape)} {getattr(each.dtype, 'name', each.dtype)}" for each in variables]
    expected = broadcast_object(kinds, root_rank, "keras.variables")
    if not on_any_rank("keras.variables", kinds != expected)[0]:
        return
    complaint = None
    for variable, own, roots in itertools.zip_longest(variables, kinds, expected):
        if own != roots and complaint is None:
            mine = "nothing" if own is None else f"'{name_of(variable)}' of {own}"
            complaint = f"rank {rank()} has {mine} where rank {root_rank} has {roots or 'nothing'}"
    first = next(filter(None, allgather_object(complaint, "keras.variables")))
    raise PermanentHorovodInternalError(
        f"The ranks' variables cannot be broadcast: {first}. Build and compile the same model on "
        "every rank, or name the variables that differ as local ones"
    )
