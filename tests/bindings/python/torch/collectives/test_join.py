"""join: ranks that have run out of data wait while the others go on."""

import pytest
import torch
from registered_sets import registered
from sample_tensors import DTYPES, assert_same, sample, samples

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_layout")


def test_joined_ranks_add_nothing_but_count_for_the_average():
    for name in (None, "step", "step"):
        for step in range(2 * hvd.rank() + 1):
            active = samples((5,))[(step + 1) // 2 :]
            result = hvd.allreduce(sample(hvd.rank(), (5,)), name=name)
            torch.testing.assert_close(result, active.sum(0) / hvd.size())
        assert hvd.join() == hvd.size() - 1
        assert hvd.allreduce(torch.ones(()), op=hvd.Sum).item() == hvd.size()


def test_joined_ranks_are_left_out_of_min_max_and_product():
    if hvd.rank() != 0:
        for dtype in DTYPES:
            active = samples((40,), dtype)[1:].double()
            for op, expected in [
                (hvd.Min, active.amin(0)),
                (hvd.Max, active.amax(0)),
                (hvd.Product, active.prod(0)),
            ]:
                result = hvd.allreduce(sample(hvd.rank(), (40,), dtype), op=op)
                assert_same(result, expected.to(dtype))
    assert hvd.join(hvd.local_rank()) != 0


def test_joined_ranks_are_left_out_whatever_the_scale():
    if hvd.rank() == 1:
        for factor in (-1, 0, 2):
            for op in (hvd.Min, hvd.Max, hvd.Product):
                for tensor in (torch.tensor([3.0, -4.0]), torch.tensor([3, -4])):
                    assert_same(
                        hvd.allreduce(tensor, op=op, prescale_factor=factor), factor * tensor
                    )
    assert hvd.join() == 1


def test_groups_and_barriers_go_on():
    if hvd.rank() == 0:
        tensors = [sample(0, (300_000,)), sample(0, (2,), torch.int64), sample(0, (0,))]
        assert_same(hvd.grouped_allreduce(tensors, op=hvd.Sum), tensors)
        hvd.barrier()
    assert hvd.join() == 0


def test_an_operation_that_was_started_before_the_join_counts():
    handle = hvd.allreduce_async(torch.ones(()), name="early", op=hvd.Sum) if hvd.rank() else None
    if handle is None:
        assert hvd.allreduce(torch.ones(()), name="early", op=hvd.Sum).item() == hvd.size()
    hvd.join()
    assert handle is None or hvd.synchronize(handle).item() == hvd.size()


def test_other_collectives_fail_on_the_active_ranks():
    tensor = torch.ones(hvd.size())
    if hvd.rank() != 1:
        for collective in (hvd.allgather, hvd.alltoall, hvd.reducescatter):
            with pytest.raises(hvd.HorovodInternalError, match="not supported with Join: rank 1"):
                collective(tensor)
        with pytest.raises(hvd.HorovodInternalError, match=r"culprit.* not supported with Join"):
            hvd.broadcast(tensor, 0, "culprit")
    hvd.join()
    assert len(hvd.allgather(tensor)) == hvd.size() ** 2


def test_all_ranks_name_the_same_last_one():
    for _ in range(20):
        assert len(set(hvd.allgather_object(hvd.join()))) == 1


def test_a_set_without_joined_ranks_is_not_affected():
    with registered(range(1, hvd.size())) as (others,):
        if others.included():
            gathered = hvd.allgather(torch.tensor([hvd.rank()]), process_set=others)
            assert gathered.tolist() == others.ranks
        hvd.join()


def test_a_joined_rank_stands_in_for_more_than_it_holds_at_once():
    if hvd.rank() != 0:
        lengths = (3, 2**21 - 1, 2**22 + 5, 7)
        ramps = [torch.arange(length) % 251 + 1.0 for length in lengths]
        results = hvd.grouped_allreduce(
            [ramp * hvd.rank() for ramp in ramps], op=hvd.Min, prescale_factor=2
        )
        for result, ramp in zip(results, ramps):
            assert torch.equal(result, 2 * ramp)
    hvd.join()
