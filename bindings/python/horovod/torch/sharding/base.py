"""What a ShardedOptimizer is at either stage."""

from __future__ import annotations

from typing import Any, Callable, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from horovod.common.process_sets import ProcessSet
from horovod.torch.compiling import eager
from horovod.torch.sharding import checkpoint, transfer
from horovod.torch.sharding.engine import Engine
from horovod.torch.sharding.pieces import WHOLE, Piece
from horovod.torch.sharding.plain_form import to_plain
from horovod.torch.sharding.shards import Shards, Storage, Version


class ShardedBase(Optimizer):
    """Has the parameter groups of the user's optimizer, and this rank's stretches of its state."""

    is_distributed = True

    def __init__(
        self, optimizer: Optimizer, storage: Storage, process_set: ProcessSet, elastic_copies: int
    ) -> None:
        # The very same groups, which a scheduler of the original may be changing.
        super().__init__(optimizer.param_groups, optimizer.defaults)
        self.elastic_copies = elastic_copies
        self._shards = Shards(self, Engine(type(optimizer), vars(optimizer)), storage, process_set)
        self._shards.load(self._shards.source_of(optimizer.state_dict()))
        self._consolidated: tuple[Version, Piece] | None = None
        optimizer.state.clear()

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update this rank's stretch of each parameter, and fetch the others'."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._consolidated = None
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
            OSError: On all ranks, if one cannot write. An earlier checkpoint there is unchanged.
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
        self._consolidated = None
        whole = transfer.consolidate(self._shards, to)
        if whole is not None:
            self._consolidated = self._shards.version, whole

    @eager
    def state_dict(self) -> dict[str, Any]:
        """Return that of the plain optimizer, on the rank that has just consolidated it."""
        own = self._shards.describe()
        if self._shards.place == WHOLE or (not own["state"] and not own["masters"]):
            return to_plain(own)
        if self._consolidated is None or self._consolidated[0] != self._shards.version:
            raise RuntimeError(
                "This rank has only a part of the optimizer's state. On every rank, call "
                "optimizer.save_checkpoint(folder), or optimizer.consolidate_state_dict() before "
                "rank 0 calls state_dict()"
            )
        return to_plain({**self._consolidated[1], "groups": own["groups"]})

    @eager
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep this rank's part of a plain optimizer's state. It waits for no other rank.

        Raises:
            ValueError: It is for another model or optimizer. Nothing has changed.
        """
        self._shards.load(self._shards.source_of(state_dict))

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
