"""Process sets: how they are registered, and operations within them."""

import os
import pickle

import numpy as np
import pytest
import torch
from launcher_harness import eventually
from registered_sets import registered
from sample_tensors import assert_same, sample

import horovod.torch as hvd


def known_sets():
    return hvd.mpi_ops._basics._get_process_set_ids_and_ranks()


def join_again(**options):
    hvd.barrier()
    hvd.shutdown()
    hvd.init(**options)


def sum_of_ranks(process_set=hvd.global_process_set, name=None):
    tensor = torch.tensor(hvd.rank())
    return hvd.allreduce(tensor, name=name, op=hvd.Sum, process_set=process_set).item()


def test_a_set_that_is_not_registered():
    process_set = hvd.ProcessSet(iter([2, 0]))
    assert str(process_set) == "ProcessSet(process_set_id=None, ranks=[0, 2], mpi_comm=None)"
    assert (process_set.size(), process_set.rank()) == (None, None)
    assert process_set != hvd.ProcessSet([0, 2])


def test_the_global_set_survives_pickling_as_itself():
    assert pickle.loads(pickle.dumps(hvd.global_process_set)) is hvd.global_process_set
    assert pickle.loads(pickle.dumps(hvd.ProcessSet([1]))).ranks == [1]


@pytest.mark.parametrize("ranks", [[0.0], ["0"], np.arange(2), 3], ids=str)
def test_ranks_are_python_ints(ranks):
    with pytest.raises(ValueError, match="Python ints"):
        hvd.ProcessSet(ranks)


@pytest.mark.usefixtures("on_every_layout")
class TestOperations:
    def test_every_collective_goes_by_the_order_and_size_of_the_set(self):
        ranks = [rank for rank in range(hvd.size()) if rank != hvd.size() - 2]
        with registered(ranks[::-1]) as (process_set,):
            if process_set.included():
                own, where = ranks.index(hvd.rank()), {"process_set": process_set}
                inputs = torch.stack([sample(rank, (len(ranks), 3)) for rank in ranks])
                tensor, total = inputs[own], inputs.sum(0)
                torch.testing.assert_close(hvd.allreduce(tensor, **where), inputs.mean(0))
                assert_same(hvd.grouped_allreduce([tensor], op=hvd.Sum, **where), [total])
                assert_same(hvd.allgather(tensor, **where), inputs.flatten(0, 1))
                assert_same(hvd.broadcast(tensor, ranks[-1], **where), inputs[-1])
                assert_same(hvd.alltoall(tensor, **where), inputs[:, own])
                assert_same(hvd.reducescatter(tensor, op=hvd.Sum, **where), total[own : own + 1])
                wait = hvd.sparse_allreduce_async(tensor.to_sparse(), None, hvd.Average, **where)
                torch.testing.assert_close(wait().to_dense(), inputs.mean(0))
                assert hvd.broadcast_object(hvd.rank(), ranks[-1], **where) == ranks[-1]
                hvd.barrier(process_set)

    def test_disjoint_sets_never_wait_for_each_other(self, tmp_path):
        with registered(range(0, hvd.size(), 2), range(1, hvd.size(), 2)) as (even, odd):
            # The odd ranks stay out of the library, with an operation half started.
            if hvd.rank() == 1:
                handle = hvd.allreduce_async(torch.tensor(1), None, "x", hvd.Sum, process_set=odd)
            if even.included():
                assert {sum_of_ranks(even, "x") for _ in range(20)} == {sum(even.ranks)}
                (tmp_path / "done").touch()
            else:
                assert eventually((tmp_path / "done").exists)
                total = hvd.synchronize(handle) if hvd.rank() == 1 else sum_of_ranks(odd, "x")
                assert total == sum(odd.ranks)

    def test_unnamed_operations_match_by_their_order_within_each_set(self):
        with registered([0], range(1, hvd.size())) as sets:
            own = sets[hvd.rank() > 0]
            for _ in range(3 * own.ranks[0] + 1):
                assert sum_of_ranks(own) == sum(own.ranks)
            assert sum_of_ranks() == sum(range(hvd.size()))

    def test_one_name_is_in_flight_in_overlapping_sets(self):
        with registered(range(1, hvd.size()), range(hvd.size() - 1)) as sets:
            own = [each for each in (*sets, hvd.global_process_set) if each.included()]
            handles = {
                each: hvd.allgather_async(torch.tensor([hvd.rank()]), "x", each)
                for each in (own if hvd.rank() % 2 else own[::-1])
            }
            for each in own:
                assert hvd.synchronize(handles[each]).tolist() == each.ranks


@pytest.mark.usefixtures("on_two_hosts")
class TestRegistration:
    def test_a_set_describes_itself_to_members_and_others(self):
        join_again()
        with registered([2, 0]) as (pair,):
            assert str(pair) == "ProcessSet(process_set_id=1, ranks=[0, 2], mpi_comm=None)"
            assert (pair.size(), pair.included()) == (2, hvd.rank() in (0, 2))
            if pair.included():
                assert pair.rank() == hvd.rank() // 2
            else:
                with pytest.raises(ValueError, match="not part of"):
                    pair.rank()

    def test_freed_ids_are_used_again_oldest_first(self):
        join_again(process_sets="DYNAMIC")
        assert os.environ.pop("HOROVOD_DYNAMIC_PROCESS_SETS") == "1"
        first = hvd.ProcessSet([0])
        assert hvd.add_process_set(first) is first
        _, third = hvd.add_process_set([1]), hvd.add_process_set([2])
        assert list(map(hvd.remove_process_set, [third, first, first])) == [True, True, False]
        assert hvd.remove_process_set(hvd.global_process_set) is False
        assert first.process_set_id is None
        for ranks in ([0, 3], [1, 2], [3]):
            hvd.add_process_set(ranks)
        assert known_sets() == {0: [0, 1, 2, 3], 1: [1, 2], 2: [1], 3: [0, 3], 4: [3]}
        join_again()

    def test_static_sets_get_their_ids_in_place_and_lose_them_at_shutdown(self):
        sets = [hvd.ProcessSet([1, 3]), hvd.ProcessSet([0, 2])]
        for _ in range(2):
            join_again(process_sets=sets)
            hvd.init(process_sets=sets)
            assert [each.process_set_id for each in sets] == [1, 2]
            assert sum_of_ranks(sets[1 - hvd.rank() % 2]) == (4 if hvd.rank() % 2 else 2)
        with pytest.raises(ValueError, match="cannot register new process sets"):
            hvd.init(process_sets=[hvd.ProcessSet([0])])
        join_again()
        assert [each.process_set_id for each in sets] == [None, None]
        assert known_sets() == {0: [0, 1, 2, 3]}

    @pytest.mark.parametrize(
        ("lists_of", "cause"),
        [
            (lambda _: [[0, 1], [1, 0]], "is a duplicate"),
            (lambda _: [[0, 1, 2, 3]], "is a duplicate"),
            (lambda _: [[0, 4]], "initialization failed.*ranks 0 to 3"),
            (lambda _: [[1, 1]], "initialization failed.*twice"),
            (lambda rank: [[rank % 2]], "initialization failed"),
            (lambda rank: [[0]] * (rank % 2), "initialization failed"),
        ],
        ids=["repeated", "world", "no such rank", "rank twice", "differing", "missing"],
    )
    def test_bad_static_sets_fail_init_on_every_rank(self, lists_of, cause):
        with pytest.raises(ValueError, match=cause):
            join_again(process_sets=list(map(hvd.ProcessSet, lists_of(hvd.rank()))))
        assert not hvd.is_initialized()
        hvd.init()
        assert sum_of_ranks() == 6

    def test_a_bad_addition_fails_on_every_rank_and_the_job_goes_on(self):
        with registered([0, 1]):
            for ranks, cause in [
                (hvd.ProcessSet([1, 0]), "duplicate process set"),
                (hvd.ProcessSet(range(4)), "duplicate process set"),
                ([0, 1] if hvd.rank() == 2 else [0, 2], r"same changes.*\[0, 1\] on rank 2"),
                ([0, 1] if hvd.rank() == 2 else range(4), r"same changes.*\[0, 1\] on rank 2"),
                ([], "invalid"),
                ([-1], "invalid"),
                ([2**70], "invalid"),
                ([0, 7] if hvd.rank() == 2 else [0, 2], r"same changes.*\[0, 7\] on rank 2"),
            ]:
                with pytest.raises(ValueError, match=cause):
                    hvd.add_process_set(ranks)
        assert sum_of_ranks() == 6

    def test_the_ranks_of_a_registered_set_give_that_set(self):
        with registered([0, 3]) as (pair,):
            assert hvd.add_process_set([3, 0]) is pair
            assert hvd.add_process_set(range(4)) is hvd.global_process_set
            if pair.included():
                assert sum_of_ranks(pair) == 3
        with registered([0, 3]) as (successor,):
            assert successor is not pair

    def test_removal_fails_an_operation_that_a_member_never_started_and_later_ones(self):
        with registered([0, 2]) as (pair,):
            if hvd.rank() == 0:
                handle = hvd.allreduce_async(torch.ones(1), process_set=pair)
        if hvd.rank() == 0:
            with pytest.raises(hvd.HorovodInternalError, match="has been removed"):
                hvd.synchronize(handle)
        with pytest.raises(ValueError, match="does not exist, or has not been registered"):
            sum_of_ranks(pair)

    def test_only_members_take_part(self):
        tensor = torch.ones(2)
        with registered([1, 2]) as (pair,):
            if pair.included():
                with pytest.raises(ValueError, match="invalid root rank"):
                    hvd.broadcast(tensor, 0, process_set=pair)
                assert sum_of_ranks(pair) == 3
            else:
                for collective in (hvd.allreduce, hvd.allgather, hvd.alltoall):
                    with pytest.raises(ValueError, match="not a member of the provided process"):
                        collective(tensor, process_set=pair)
                with pytest.raises(ValueError, match="not a member of the provided process"):
                    hvd.barrier(pair)
                with pytest.raises(ValueError, match="Invalid process set id"):
                    hvd.reducescatter(tensor, process_set=pair)

    def test_a_list_of_ranks_forms_a_job_in_its_own_order(self):
        launched = hvd.rank()
        members = [3, 0] if launched in (0, 3) else [1, 2]
        join_again(comm=members)
        assert hvd.allgather_object(launched) == members
        join_again(comm=[])
        assert hvd.allgather_object(launched) == [0, 1, 2, 3]
