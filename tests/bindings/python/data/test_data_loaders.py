"""horovod.data."""

import itertools
import multiprocessing
import sys
import threading

import pytest
from launcher_harness import HANG_GUARD, eventually

from horovod.data import AsyncDataLoaderMixin, BaseDataLoader


class Loader(BaseDataLoader):
    def __init__(self, epoch):
        self.epoch, self.readers, self.read = epoch, set(), 0

    def _iterate(self):
        for batch in self.epoch:
            self.readers.add(threading.current_thread())
            self.read += 1
            if isinstance(batch, BaseException):
                raise batch
            yield batch

    def _process_batch(self, batch):
        return 10 * batch


class AsyncLoader(AsyncDataLoaderMixin, Loader):
    pass


@pytest.fixture
def make():
    loaders = []

    def make_loader(epoch, size=4, debug=False):
        loaders.append(AsyncLoader(size, debug, epoch=epoch))
        return loaders[-1]

    yield make_loader
    for loader in loaders:
        loader.close_async_loader()
        assert all(not each.is_alive() or not each.daemon for each in loader.readers)


def test_the_base_class_needs_two_methods_and_passes_batches_on():
    for use in (len, lambda loader: next(iter(loader))):
        with pytest.raises(NotImplementedError):
            use(BaseDataLoader())
    plain = type("Plain", (BaseDataLoader,), {"_iterate": lambda _: iter("ab")})
    assert (list(iter(plain())), list(iter(Loader([1, 2])))) == (["a", "b"], [10, 20])


def one_pass(loader):
    return list(iter(loader))


@pytest.mark.parametrize("size", [0, 1, 64])
def test_every_pass_is_one_epoch(make, size):
    loader = make(range(5), size)
    assert loader.read == 0
    assert [one_pass(loader) for _ in range(3)] == [[0, 10, 20, 30, 40]] * 3
    (reader,) = loader.readers
    assert reader.daemon if size else reader is threading.current_thread()


def test_it_reads_into_the_next_epoch_as_far_as_the_queue_allows(make):
    loader = make(range(9), size=4)
    one_pass(loader)
    assert eventually(lambda: loader.read == 9 + 4 + 1)
    loader.close_async_loader()
    assert loader.read == 9 + 4 + 1


def test_a_pass_after_a_break_or_a_close_starts_from_the_beginning(make):
    loader = make(range(3))
    for taken in (1, 3, 2):
        assert list(itertools.islice(loader, taken)) == [0, 10, 20][:taken]
    assert one_pass(loader) == [0, 10, 20]
    loader.close_async_loader()
    assert one_pass(loader) == [0, 10, 20]


def test_a_pass_that_another_has_overtaken_raises_and_a_closed_one_ends(make):
    loader = make(range(3))
    first, second = iter(loader), iter(loader)
    assert (next(first), next(second)) == (0, 0)
    with pytest.raises(RuntimeError, match="later pass"):
        next(first)
    loader.close_async_loader()
    assert list(second) == []


def test_a_forked_child_reads_ahead_by_itself(make):
    loader = make(range(100))
    expected = one_pass(loader)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(one_pass(loader) + one_pass(loader) != expected * 2), daemon=True
    )
    child.start()
    child.join(HANG_GUARD)
    assert child.exitcode == 0


def test_none_ends_the_epoch(make):
    loader = make([1, None, 2])
    assert (one_pass(loader), one_pass(loader)) == ([10], [20])


@pytest.mark.parametrize("error", [KeyError("bad record"), SystemExit()], ids=repr)
def test_the_readers_exception_follows_its_batches_in_every_pass(make, error):
    loader = make([1, error])
    for _ in range(2):
        batches = iter(loader)
        assert next(batches) == 10
        with pytest.raises(type(error)):
            next(batches)


def test_it_prints_its_status_and_on_request_each_batch(make, capsys):
    for debug, lines in [(False, 1), (True, 3)]:
        one_pass(make(range(2), debug=debug))
        assert capsys.readouterr().out.count("AsyncLoader: ") == lines
