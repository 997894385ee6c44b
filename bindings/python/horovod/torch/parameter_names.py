"""Names an optimizer's parameters, so that ranks can match their gradients in any order."""

from __future__ import annotations

from collections import Counter
from typing import Iterable, Mapping

from torch import Tensor
from torch.optim import Optimizer

UNNAMED = "allreduce.noname"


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
        parameter: known.get(parameter) or f"{UNNAMED}.{g}.{i}"
        for g, group in enumerate(optimizer.param_groups)
        for i, parameter in enumerate(group["params"])
    }
