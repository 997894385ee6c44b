"""A sampler that divides the rest of an epoch among the current ranks."""

from __future__ import annotations

import itertools
import random
from typing import Iterator, Mapping, Sized

from torch.utils.data import Sampler

from horovod.common import layout
from horovod.data.prefetcher import invalidate_prefetched


class ElasticSampler(Sampler[int]):
    """Like `DistributedSampler`, but it can resume in the middle of an epoch at another size.

    Pass it to `TorchState`, call `record_batch` after each step, and call `set_epoch` at the end of
    an epoch. Up to `size() - 1` indices of an epoch are repeated, so that all ranks get the same
    number.

    Args:
        dataset: Only its length is used.
        shuffle: Whether to shuffle the indices anew in each epoch.
        seed: The seed for shuffling. It must be the same on every rank.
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
        """Start this epoch from its beginning. Call it at the end of the previous epoch."""
        self.load_state_dict({"epoch": epoch, "processed_num": 0})

    def record_batch(self, batch_idx: int, batch_size: int) -> None:
        """Record that every rank has used `batch_size` more indices. `batch_idx` has no effect."""
        self.processed_num += batch_size * self.num_replicas

    def state_dict(self) -> dict[str, int]:
        """Return the epoch, and how many of its indices all ranks together have used."""
        return {"epoch": self.epoch, "processed_num": self.processed_num}

    def load_state_dict(self, state_dict: Mapping[str, int]) -> None:
        """Resume from a result of `state_dict`."""
        self.epoch, self.processed_num = state_dict["epoch"], state_dict["processed_num"]
        self.reset()

    def reset(self) -> None:
        """Divide the unused indices among the current ranks."""
        self.num_replicas, self.rank = layout.size(), layout.rank()
        self.remaining_indices = self._order_of_epoch()[self.processed_num :]
        self.num_samples = -(-len(self.remaining_indices) // self.num_replicas)
        self.total_size = self.num_samples * self.num_replicas
        invalidate_prefetched()

    def __iter__(self) -> Iterator[int]:
        self.indices = list(
            itertools.islice(itertools.cycle(self.remaining_indices), self.total_size)
        )
        return iter(self.indices[self.rank :: self.num_replicas])

    def __len__(self) -> int:
        return self.num_samples

    def _order_of_epoch(self) -> list[int]:
        # Cached, since one recovery resets three times, and shuffling a million indices takes half
        # a second.
        key = len(self.dataset), self.shuffle, self.seed + self.epoch
        if key != self._order_key:
            self._order, self._order_key = list(range(len(self.dataset))), key
            if self.shuffle:
                random.Random(self.seed + self.epoch).shuffle(self._order)
        return self._order
