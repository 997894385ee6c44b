"""The optax transformation that averages gradients before another one sees them."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from horovod.common.array_replicas import ReplicaCheck
from horovod.common.compression import Compressor, NoneCompressor
from horovod.common.gradient_options import check_predivide_factor
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Average, Sum
from horovod.jax.collectives import allreduce
from horovod.jax.gradients import reduce_gradients
from horovod.jax.trees import Leaves
from horovod.numpy.operations import Reduction

_HOW_TO_BROADCAST = "params, opt_state = hvd.broadcast((params, opt_state), root_rank=0)"


def DistributedOptimizer(  # noqa: N802
    optimizer: Any,
    name: str | None = None,
    compression: Compressor = NoneCompressor,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Return an optax transformation that averages the gradients, and passes them to `optimizer`.

    Wrap the whole optimizer, including any `chain`, `MultiSteps` or `apply_if_finite`. Whatever is
    outside the wrapper sees only this rank's gradients.

    The state is that of `optimizer`, so checkpoints fit both. The replica check compares that
    state, and the parameters if `update` gets them. The extra argument `value`, which is the loss,
    is averaged too.

    Args:
        optimizer: An `optax.GradientTransformation`.
        name: Keeps the steps of two optimizers for trees of the same structure from pairing.
        compression: Applied to the gradients before the reduction, and undone after it.
        op: `Average` or `Sum`.
        gradient_predivide_factor: Divides the gradients before the sum, and multiplies the result.
        process_set: The ranks that train together. A rank outside it trains alone.
    """
    import optax  # The collectives do not need it.

    if op not in (Average, Sum):
        raise ValueError(f"op must be hvd.Average or hvd.Sum, not {op!r}")
    check_predivide_factor(gradient_predivide_factor, op)
    reduction = Reduction(op, 1 / gradient_predivide_factor, gradient_predivide_factor)
    inner = optax.with_extra_args_support(optimizer)
    check = ReplicaCheck(process_set, _HOW_TO_BROADCAST)
    label = "optimizer" if name is None else f"optimizer '{name}'"

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        if "value_fn" in extra:
            raise NotImplementedError(
                "A line search would see only this rank's loss. Use the optimizer unwrapped, with "
                "value_fn=lambda p: hvd.allreduce(loss(hvd.allreduce(p)))"
            )
        if extra.get("value") is not None and process_set.included():
            extra["value"] = allreduce(extra["value"], op=op, process_set=process_set)
        gradients = Leaves(updates, compression)
        watched = {**_arrays_in("params", params), **_arrays_in("opt_state", state)}
        paths = list(watched)
        match = gradients.match(None, process_set)
        reduced = reduce_gradients(
            match._replace(layout=f"a step of the {label} on {match.layout or 'an array'}"),
            reduction,
            gradients.arrays,
            check,
            lambda values: check.compare(label, zip(paths, values), ()),
            list(watched.values()),
        )
        return inner.update(gradients.rebuild(reduced), state, params, **extra)

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _arrays_in(label: str, tree: Any) -> dict[str, Any]:
    """Return the arrays by their paths. A model may have other leaves too, such as functions."""
    leaves = Leaves(
        jax.tree_util.tree_map(
            lambda leaf: leaf if isinstance(leaf, (jax.Array, np.ndarray)) else None, tree
        )
    )
    return {label + path: array for path, array in zip(leaves.paths, leaves.arrays)}
