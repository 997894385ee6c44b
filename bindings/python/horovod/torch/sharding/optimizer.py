"""`ShardedOptimizer`, and its two stages.

Stage 1 shards the optimizer's state, and reduces gradients as `DistributedOptimizer` does. Stage 2
shards the gradients too.
"""

from __future__ import annotations

import contextlib
import math
import types
import weakref
from typing import Any, Callable, ContextManager, Iterable, NoReturn, Sequence, cast

import torch
from torch import Tensor
from torch.nn import utils
from torch.optim import Optimizer

from horovod.common.life_cycle import is_elastic
from horovod.common.process_sets import ProcessSet, global_process_set
from horovod.common.reduce_ops import Adasum, Average, Max, Sum
from horovod.torch.collectives.allreduce import allreduce_
from horovod.torch.compiling import eager
from horovod.torch.compression import Compression, Compressor
from horovod.torch.gradients.transfer import Reduction
from horovod.torch.gradients.watcher import Overflows, share_overflow
from horovod.torch.optimizer import distribute, read_options
from horovod.torch.optimizer_state import optimizers_in, parameters_of
from horovod.torch.sharding import checkpoint, engine, transfer
from horovod.torch.sharding.engine import Engine
from horovod.torch.sharding.gradients import SETS_TO_NONE_BY_DEFAULT, GradientSums
from horovod.torch.sharding.scatter import GradientScatter
from horovod.torch.sharding.shards import Shards, Storage, check_separate


def ShardedOptimizer(  # noqa: N802
    optimizer: Optimizer,
    named_parameters: Iterable[tuple[str, Tensor]] | None = None,
    compression: Compressor = Compression.none,
    backward_passes_per_step: int = 1,
    op: int = Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: int | Sequence[Sequence[Tensor]] | None = None,
    sparse_as_dense: bool = False,
    process_set: ProcessSet = global_process_set,
    *,
    stage: int = 1,
    master_weights: bool = True,
    offload: bool = False,
    bucket_bytes: int = 8 << 20,
    elastic_copies: int = 1,
    check_elementwise: bool = True,
) -> ShardedBase:
    """Like `DistributedOptimizer`, but shard the optimizer's state across the ranks (ZeRO).

    The first ten arguments are those of `DistributedOptimizer`. Afterwards use only the result, not
    `optimizer`. The result adds the methods `save_checkpoint`, `load_checkpoint`,
    `consolidate_state_dict`, `clip_grad_norm_` and `clip_grad_value_`.

    Args:
        stage: 1 shards the state. 2 shards the gradients too, and frees each `.grad` in backward.
        master_weights: Update 16-bit weights through float32 copies, with a float32 state.
        offload: For weights on a GPU, keep the state and run the update on the CPU.
        bucket_bytes: At stage 2, how many bytes of gradients go into one operation.
        elastic_copies: In an elastic job, on how many other hosts a commit backs up each shard.
        check_elementwise: Test an optimizer that is not one of PyTorch's, and refuse it if it needs
            whole tensors.

    Raises:
        ValueError: The optimizer needs whole tensors, or an argument is invalid.
    """
    for name, value in ("bucket_bytes", bucket_bytes), ("elastic_copies", elastic_copies):
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} must be a whole number, and not negative, but is {value!r}")
    if stage not in (1, 2):
        raise ValueError(f"stage is {stage!r}, but must be 1 or 2. FSDP2 on 'hvd' gives stage 3")
    if stage == 2 and compression not in (Compression.none, Compression.fp16, Compression.bf16):
        raise ValueError("Stage 2 takes only hvd.Compression's own, which keep a tensor's shape")
    if op == Adasum or (stage == 2 and op not in (Average, Sum)):
        raise ValueError(f"At stage {stage}, op={op} cannot be used; pass hvd.Average or hvd.Sum")
    names, reduction = read_options(
        optimizer,
        named_parameters,
        Reduction(compression, op, gradient_predivide_factor, sparse_as_dense, process_set),
        backward_passes_per_step,
        num_groups,
        groups,
    )
    if is_elastic() and process_set is not global_process_set:
        raise ValueError("In an elastic job, ShardedOptimizer works only in the global process set")
    if check_elementwise:
        first = next(each for group in optimizer.param_groups for each in group["params"])
        engine.check_elementwise(optimizer, torch.device("cpu") if offload else first.device)

    storage = Storage(bool(offload), bool(master_weights))
    if stage == 2 and process_set.included():
        sharded = _ShardedGradients(optimizer, storage, process_set, elastic_copies)
        sharded._attach(reduction, names, bucket_bytes)
        sharded.backward_passes_per_step = backward_passes_per_step
        return sharded
    undistributed = _ShardedState(optimizer, storage, process_set, elastic_copies)
    return cast(ShardedBase, distribute(undistributed, names, reduction, backward_passes_per_step))


class ShardedBase(Optimizer):
    """The result of `ShardedOptimizer`: the original's groups, and this rank's shards of state."""

    is_distributed = True

    def __init__(
        self, optimizer: Optimizer, storage: Storage, process_set: ProcessSet, elastic_copies: int
    ) -> None:
        if len(optimizers_in(optimizer)) > 1:
            raise ValueError(
                f"{type(optimizer).__name__} cannot be sharded, since it holds another optimizer. "
                "Use hvd.DistributedOptimizer"
            )
        check_separate({each for each in parameters_of(optimizer) if each.requires_grad})
        super().__init__(optimizer.param_groups, optimizer.defaults)
        # Share the list, which a scheduler of the original changes.
        self.param_groups = optimizer.param_groups
        self.elastic_copies = elastic_copies
        self._shards = Shards(self, Engine(optimizer), storage, process_set)
        self._shards.load_state_dict(type(optimizer).state_dict(optimizer))
        # Redirect the original's methods. Its own load would replace its groups, and fill a state
        # that nothing uses.
        for name in "state_dict", "load_state_dict":
            setattr(optimizer, name, _forward(name, self._shards, optimizer))

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update this rank's shard of each parameter, and gather the other shards."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._shards.step(self._take_gradients())
        return loss

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the reduced gradients to a norm of at most `max_norm`, and return their norm."""
        raise NotImplementedError

    def clip_grad_value_(self, clip_value: float) -> None:
        """Limit each element of the reduced gradients to this magnitude."""
        raise NotImplementedError

    @eager
    def save_checkpoint(self, path: checkpoint.Folder) -> None:
        """Write the state into the folder `path`. Every rank calls this, and writes its own file.

        Raises:
            OSError: On all ranks, if one cannot write or is interrupted. A rank that a signal
                handler interrupted raises that exception. The folder still has a complete
                checkpoint, if it had one.
        """
        checkpoint.save(self._shards, path)

    @eager
    def load_checkpoint(self, path: checkpoint.Folder) -> None:
        """Read this rank's shards from a checkpoint of any job size. It does not communicate.

        Raises:
            FileNotFoundError: There is no such folder.
            ValueError: It is damaged, or for another model or optimizer. Nothing has changed.
        """
        self._shards.load(checkpoint.open_source(path, self._shards.kind))

    @eager
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather the whole state on the CPU of rank `to`, for `state_dict`. All ranks call this."""
        self._shards.consolidated = None
        whole = transfer.consolidate(self._shards, to)
        if whole is not None:
            self._shards.consolidated = self._shards.version, whole

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Return the plain optimizer's state dict, on the rank that has just consolidated it."""
        return self._shards.state_dict()

    @eager
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's shards from a plain optimizer's state dict. It does not communicate.

        Raises:
            ValueError: It is for another model or optimizer. Nothing has changed.
        """
        self._shards.load_state_dict(state_dict)

    def __getstate__(self) -> NoReturn:
        raise TypeError(
            "A ShardedOptimizer holds only a part of its state, so it cannot be copied or pickled; "
            "use save_checkpoint, or consolidate_state_dict and state_dict"
        )

    def _broadcast_state(self, root_rank: int) -> None:
        transfer.broadcast_shards(self._shards, root_rank)

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        """Return this rank's shard of each reduced gradient, in the same order on all ranks."""
        raise NotImplementedError


def _forward(name: str, shards: Shards, original: Optimizer) -> Callable[..., Any]:
    """Return a method for the original that calls that of `shards`, and keeps neither alive."""
    find_shards, find_original = weakref.ref(shards), weakref.ref(original)

    def method(*args: Any, **kwargs: Any) -> Any:
        owner = find_shards() or find_original()
        return getattr(type(owner), name)(owner, *args, **kwargs)

    return method


class _ShardedState(ShardedBase):
    """Stage 1. Every `.grad` holds the whole reduced gradient."""

    _wrapping: Any  # Set by `distribute`.

    @eager
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the reduced gradients to a norm of at most `max_norm`, and return their norm."""
        self._wrapping.gradients.synchronize()
        return utils.clip_grad_norm_(self._shards.parameters(), max_norm, norm_type)

    @eager
    def clip_grad_value_(self, clip_value: float) -> None:
        """Limit each element of the reduced gradients to this magnitude."""
        self._wrapping.gradients.synchronize()
        utils.clip_grad_value_(self._shards.parameters(), clip_value)

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        shards = {}
        for parameter in self._shards.parameters():
            if (gradient := parameter.grad) is not None:
                flat = (gradient.to_dense() if gradient.is_sparse else gradient).reshape(-1)
                shard = flat[self._shards.place.shard_of(len(flat))]
                is_view = not gradient.is_sparse and gradient.is_contiguous()
                # A copy lets the rest be freed.
                shards[parameter] = shard if is_view else shard.clone()
        return shards


class _ShardedGradients(ShardedBase):
    """Stage 2. Every `.grad` is None after backward, and the optimizer holds this rank's shard."""

    backward_passes_per_step: int  # It has no effect, since every pass is reduced.

    def _attach(self, reduction: Reduction, names: dict[Tensor, str], bucket_bytes: int) -> None:
        self.process_set = reduction.process_set
        sums = GradientSums(self._shards)
        self._scatter = GradientScatter(self, names, reduction, bucket_bytes, sums)
        self._scatter.attach()

    @eager
    def synchronize(self) -> None:
        """Wait until the gradients so far are reduced. The other methods do this as needed."""
        self._reduced()

    def set_backward_passes_per_step(self, passes: int) -> None:
        """Change `backward_passes_per_step`."""
        self.backward_passes_per_step = passes

    def skip_synchronize(self) -> ContextManager[None]:
        """Return a context that does nothing, since no gradient is ever reduced twice."""
        return contextlib.nullcontext()

    @eager
    def zero_grad(self, set_to_none: bool = SETS_TO_NONE_BY_DEFAULT) -> None:
        """Drop the gradients. Every rank must drop the same backward passes."""
        super().zero_grad(set_to_none)
        self._scatter.discard(set_to_none)

    @eager
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Scale the reduced gradients to a norm of at most `max_norm`, and return their norm."""
        power = float(norm_type)
        if not power > 0:
            raise ValueError(f"norm_type must be above 0, but is {norm_type}")
        shards = [each for each in self._reduced().values() if len(each)]
        # Use a wider type, since the sum of powers may overflow the gradients' type.
        norms = [_norm_of(each, power) for each in shards]
        own = torch.tensor(
            [0.0, *(each.item() for each in norms)], dtype=torch.float64, device="cpu"
        )
        if power == math.inf:
            norm = allreduce_(own.max(), name="gradient norm", op=Max, process_set=self.process_set)
        else:
            total = own.pow(power).sum()
            norm = allreduce_(total, name="gradient norm", op=Sum, process_set=self.process_set)
            norm = norm.pow(1 / power)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0).item()  # As in PyTorch.
        if factor != 1:
            for each in shards:
                each.mul_(factor)
        return norm

    @eager
    def clip_grad_value_(self, clip_value: float) -> None:
        """Limit each element of the reduced gradients to this magnitude."""
        for each in self._reduced().values():
            each.clamp_(-clip_value, clip_value)

    def _reduced(self) -> dict[Tensor, Tensor]:
        self._shards.check_place()
        self._scatter.finish()
        shards = self._scatter.sums.present
        return {each: shards[each] for each in self._shards.parameters() if each in shards}

    def _take_gradients(self) -> dict[Tensor, Tensor]:
        gradients = self._reduced()
        self._scatter.note_step()
        return gradients

    def _horovod_unscale(self, look: Callable[[object], Overflows], zero: Tensor) -> Overflows:
        """Show GradScaler the shards. It reads only `param_groups`, and the `.grad`s in them."""
        carriers: list[Any] = []
        for shard in self._reduced().values():
            carriers.append(shard.detach())
            carriers[-1].grad = shard
        overflows = look(types.SimpleNamespace(param_groups=[{"params": carriers}]))
        return share_overflow(overflows, zero, self._scatter.finish(any(overflows.values())))


def _norm_of(shard: Tensor, power: float) -> Tensor:
    wide = torch.promote_types(shard.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(shard, power, dtype=wide)
    return norm
