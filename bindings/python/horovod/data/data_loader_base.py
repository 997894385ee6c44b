"""A data loader's skeleton, and a mixin that has it read ahead."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator

from horovod.data.prefetcher import Prefetcher


class BaseDataLoader:
    """Subclasses supply `__len__` and `_iterate`, and may override `_process_batch`."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)

    def _iterate(self) -> Iterable[Any]:
        """Yield the batches of one epoch."""
        raise NotImplementedError(f"{type(self).__name__} must define _iterate")

    def _process_batch(self, batch: Any) -> Any:
        """Return what the loop gets for this batch. It runs on the loop's thread."""
        return batch


class AsyncDataLoaderMixin:
    """Runs a loader's `_iterate` on a thread, which reads ahead, into later epochs too.

    List it before the loader: `class Fast(AsyncDataLoaderMixin, Loader)`. A batch that is None ends
    the epoch, and an exception of the thread is raised in the loop. After a pass that was left
    early, and after a reset of an elastic job, the next one starts from the beginning.

    Args:
        async_loader_queue_size: How many batches may wait. With 0 there is no thread.
        debug_data_loader: Also print a line for each batch.
        args: For the loader's constructor.
        kwargs: Likewise.
    """

    _iterate: Callable[[], Iterable[Any]]
    _process_batch: Callable[[Any], Any]

    def __init__(
        self,
        async_loader_queue_size: int = 64,
        debug_data_loader: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.async_loader_queue_size = async_loader_queue_size
        self.debug_data_loader = debug_data_loader
        self.__prefetcher: Prefetcher | None = None
        self.__is_mid_epoch = False
        super().__init__(*args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        batches = self.__take_epoch() if self.async_loader_queue_size > 0 else self._iterate()
        for index, batch in enumerate(batches):
            if self.debug_data_loader:
                self.__report(f"batch {index}")
            yield self._process_batch(batch)

    def close_async_loader(self) -> None:
        """Stop the thread, once it has read its current batch. A later pass starts another."""
        prefetcher, self.__prefetcher = self.__prefetcher, None
        if prefetcher is not None and not prefetcher.is_inherited:
            prefetcher.stop()
            self.__report("stopped reading ahead")

    def __take_epoch(self) -> Iterator[Any]:
        if self.__is_mid_epoch or (self.__prefetcher and self.__prefetcher.is_outdated):
            self.close_async_loader()
        if self.__prefetcher is None:
            self.__report(f"reading up to {self.async_loader_queue_size} batches ahead")
            self.__prefetcher = Prefetcher(self._iterate, self.async_loader_queue_size)
        prefetcher = self.__prefetcher
        self.__is_mid_epoch = True
        while (batch := prefetcher.take()) is not None:
            yield batch
        if self.__prefetcher is prefetcher:
            self.__is_mid_epoch = False
        elif self.__prefetcher is not None:
            raise RuntimeError(
                f"A later pass over this {type(self).__name__} has ended this one. For two at "
                "once, use two loaders or async_loader_queue_size=0"
            )

    def __report(self, status: str) -> None:
        print(f"{type(self).__name__}: {status}")
