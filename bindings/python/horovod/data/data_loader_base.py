"""The base class of data loaders, and a mixin that prefetches batches."""

from __future__ import annotations

from typing import Any, Callable, Iterable, Iterator

from horovod.data.prefetcher import Prefetcher


class BaseDataLoader:
    """A data loader. Subclasses define `__len__` and `_iterate`, and perhaps `_process_batch`."""

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} must define __len__")

    def __iter__(self) -> Iterator[Any]:
        for batch in self._iterate():
            yield self._process_batch(batch)

    def _iterate(self) -> Iterable[Any]:
        """Yield the batches of one epoch."""
        raise NotImplementedError(f"{type(self).__name__} must define _iterate")

    def _process_batch(self, batch: Any) -> Any:
        """Transform a batch before the training loop gets it. This runs on the loop's thread."""
        return batch


class AsyncDataLoaderMixin:
    """Prefetches a loader's batches by running its `_iterate` on a thread, across epochs too.

    List it before the loader: `class Fast(AsyncDataLoaderMixin, Loader)`. A batch that is None ends
    the epoch. An exception on the thread is raised in the training loop. If a loop is left early,
    or an elastic job is reset, the next loop starts from the beginning.

    Args:
        async_loader_queue_size: How many batches to prefetch. With 0 there is no thread.
        debug_data_loader: Print a line for each batch.
        *args: Passed to the loader's constructor.
        **kwargs: Passed to the loader's constructor.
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
        """Stop the thread after its current batch. Iterating again starts a new thread."""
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
