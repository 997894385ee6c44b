"""Shares out the part of an epoch that is left among the ranks that are there."""

from __future__ import annotations

import itertools
import random
from typing import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from horovod.common import layout
from horovod.data.prefetcher import outdate_read_ahead


class ElasticSampler(Sampler[int]):
    """Like `DistributedSampler`, but it can go on in the middle of an epoch, at another size.

    Give it to `TorchState`, call `record_batch` after each step, and `set_epoch` at the end of an
    epoch. So that all ranks get as many, up to `size() - 1` indices of an epoch come again.

    Args:
        dataset: Only its length is used.
        shuffle: Whether each epoch has an order of its own.
        seed: For that order. It must be the same on every rank.
    """

    def __init__(self, dataset: Sized, shuffle: bool = True, seed: int = 0) -> None:
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = seed
        self.epoch = 0
        self.processed_num = 0
        self._order: list[int] = []
        self._order_key: object = None
        self.reset()

    def set_epoch(self, epoch: int) -> None:
        """Begin this epoch from its start. Call it at the end of the one before."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Note that every rank has used `batch_size` more indices. `batch_idx` has no effect."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """Return the epoch, and how many of its indices all ranks together have used."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Go on from there."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Share out the unused indices anew, by the present rank and size."""
        self.num_replicas, self.rank = layout.size(), layout.rank()
        self.remaining_indices = self._order_of_epoch()[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas
        outdate_read_ahead()

    def __iter__(self) -> Iterator[int]:
        self.indices = list(
            itertools.islice(itertools.cycle(self.remaining_indices), self.total_size)
        )
        return iter(self.indices[self.rank :: self.num_replicas])

    def __len__(self) -> int:
        return self.num_samples

    def _order_of_epoch(self) -> list[int]:
        # Kept, since one recovery resets three times, and a million indices take half a second.
        key = len(self.dataset), self.shuffle, self.seed + self.epoch
        if key != self._order_key:
            self._order, self._order_key = list(range(len(self.dataset))), key
            if self.shuffle:
                random.Random(self.seed + self.epoch).shuffle(self._order)
        return self._order
