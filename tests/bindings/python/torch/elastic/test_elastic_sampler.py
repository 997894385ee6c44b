"""ElasticSampler, and the data loaders that read ahead of it."""

import random

import pytest
from elastic_job import elastic_python, run_elastic, told

import horovod.torch as hvd
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.data import AsyncDataLoaderMixin, BaseDataLoader
from horovod.torch.elastic import ElasticSampler, TorchState


class Loader(BaseDataLoader):
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def _iterate(self):
        return list(self.source)


class AsyncLoader(AsyncDataLoaderMixin, Loader):
    pass


@pytest.mark.usefixtures("on_two_ranks")
def test_ranks_take_turns_at_what_is_left_of_pythons_shuffle():
    order = list(range(11))
    random.Random(3 + 4).shuffle(order)
    sampler = ElasticSampler(range(11), seed=3)
    sampler.record_batch(0, 1)
    sampler.set_epoch(4)
    assert list(sampler) == [*order, order[0]][hvd.rank() :: 2]
    sampler.record_batch(99, 2)
    assert sampler.state_dict() == {"epoch": 4, "processed_num": 4}
    sampler.reset()
    assert list(sampler) == [*order[4:], order[4]][hvd.rank() :: 2]
    assert (len(sampler), sampler.total_size, sampler.remaining_indices) == (4, 8, order[4:])


@pytest.mark.usefixtures("on_two_hosts")
@pytest.mark.parametrize(("processed", "expected"), [(9, [9]), (10, []), (12, [])])
def test_padding_repeats_however_little_is_left(processed, expected):
    sampler = ElasticSampler(range(10), shuffle=False)
    sampler.load_state_dict({"epoch": 0, "processed_num": processed})
    assert (list(sampler), len(sampler)) == (expected, len(expected))


@pytest.mark.usefixtures("on_two_ranks")
def test_a_loader_drops_what_it_read_ahead_of_set_epoch():
    sampler = ElasticSampler(range(6), shuffle=False)
    sampler.load_state_dict({"epoch": 0, "processed_num": 4})
    loader = AsyncLoader(source=sampler)
    assert list(loader) == list(loader) == [4 + hvd.rank()]
    sampler.set_epoch(1)
    assert list(loader) == [0, 1, 2, 3, 4, 5][hvd.rank() :: 2]
    loader.close_async_loader()


@pytest.mark.usefixtures("on_two_ranks")
def test_a_loader_drops_what_it_read_ahead_of_a_reset():
    loader = AsyncLoader(source=["old share"])
    state = TorchState()
    state.register_reset_callbacks([lambda: setattr(loader, "source", ["new share"])])

    @hvd.elastic.run
    def work(state):
        batches = list(loader)
        if loader.source == ["old share"]:
            raise HostsUpdatedInterrupt(skip_sync=True)
        return batches

    assert work(state) == ["new share"]
    loader.close_async_loader()


def test_an_epoch_covers_each_index_once_although_a_host_is_removed(tmp_path):
    program = elastic_python("""
        import horovod.torch as hvd
        from torch.utils.data import DataLoader

        @hvd.elastic.run
        def train(state):
            for index, batch in enumerate(DataLoader(range(60), 2, sampler=state.sampler)):
                state.steps.append(sorted(hvd.allgather(batch).tolist()))
                state.sampler.record_batch(index, 2)
                state.commit()
                if len(state.steps) == 4:
                    resize(state, 2, "127.0.0.1:2")
            tell(state.steps)

        hvd.init()
        sampler = hvd.elastic.ElasticSampler(range(60), shuffle=False)
        train(hvd.elastic.TorchState(sampler=sampler, steps=[]))
    """)
    expected = [list(range(start, start + 6)) for start in range(0, 24, 6)]
    expected += [list(range(start, start + 4)) for start in range(24, 60, 4)]
    assert told(run_elastic(tmp_path, "localhost:1,127.0.0.1:2", program)) == [expected] * 2
