"""What a ShardedOptimizer is at either stage."""

from __future__ import annotations

import weakref
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from horovod.common.process_sets import ProcessSet
from horovod.torch.compiling import eager
from horovod.torch.optimizer_state import optimizers_in, parameters_of
from horovod.torch.sharding import checkpoint, transfer
from horovod.torch.sharding.engine import Engine
from horovod.torch.sharding.shards import Shards, Storage, check_separate


class ShardedBase(Optimizer):
    """Has the parameter groups of the user's optimizer, and this rank's stretches of its state."""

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
        self.param_groups = optimizer.param_groups  # A scheduler of the original changes these.
        self.elastic_copies = elastic_copies
        self._shards = Shards(self, Engine(optimizer), storage, process_set)
        self._shards.load_state_dict(type(optimizer).state_dict(optimizer))
        # Loaded by itself, the original would get other groups, and a state that nothing uses.
        for name in "state_dict", "load_state_dict":
            setattr(optimizer, name, _forward(name, self._shards, optimizer))

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update this rank's stretch of each parameter, and fetch the others'."""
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
        """Write the state into a folder. Every rank calls it, and writes its own part.

        Raises:
            OSError: On all ranks, if one cannot write or is interrupted. A rank that a signal
                handler has interrupted raises that exception. The folder keeps a whole checkpoint.
        """
        checkpoint.save(self._shards, path)

    @eager
    def load_checkpoint(self, path: checkpoint.Folder) -> None:
        """Read this rank's part of what a job of any size has saved. It waits for no other rank.

        Raises:
            FileNotFoundError: There is no such folder.
            ValueError: It is damaged, or for another model or optimizer. Nothing has changed.
        """
        self._shards.load(checkpoint.open_source(path, self._shards.kind))

    @eager
    def consolidate_state_dict(self, to: int = 0) -> None:
        """Copy the whole state to one rank's host memory, for its `state_dict`. All call it."""
        self._shards.consolidated = None
        whole = transfer.consolidate(self._shards, to)
        if whole is not None:
            self._shards.consolidated = self._shards.version, whole

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Return that of the plain optimizer, on the rank that has just consolidated it."""
        return self._shards.state_dict()

    @eager
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep this rank's part of a plain optimizer's state. It waits for no other rank.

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
        """Return this rank's stretch of each reduced gradient, in the same order on all ranks."""
        raise NotImplementedError


def _forward(name: str, shards: Shards, original: Optimizer) -> Callable[..., Any]:
    """Return a method for the original that calls that of `shards`, and keeps neither alive."""
    find_shards, find_original = weakref.ref(shards), weakref.ref(original)

    def method(*args: Any, **kwargs: Any) -> Any:
        owner = find_shards() or find_original()
        return getattr(type(owner), name)(owner, *args, **kwargs)

    return method
