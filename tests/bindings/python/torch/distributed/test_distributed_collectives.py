"""The operations of torch.distributed on the backend "hvd", against sums in one process."""

import functools
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from hvd_groups import all_gather_single, join_world, reduce_scatter_single
from marks import since
from registered_sets import registered
from torch.distributed import ReduceOp

import horovod.torch as hvd

pytestmark = since(2, 6)


def of_rank(rank, *shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(1, 8, shape, generator=generator).to(dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected)


def check_reductions(group):
    rank, size = group.rank(), group.size()
    for op, dtype, fold in [
        (ReduceOp.SUM, torch.bfloat16, torch.add),
        (ReduceOp.MIN, torch.int32, torch.minimum),
        (ReduceOp.MAX, torch.float64, torch.maximum),
        (ReduceOp.PRODUCT, torch.int64, torch.mul),
        (ReduceOp.BAND, torch.uint8, torch.bitwise_and),
        (ReduceOp.BOR, torch.int16, torch.bitwise_or),
        (ReduceOp.BXOR, torch.int64, torch.bitwise_xor),
        (ReduceOp.AVG, torch.float32, torch.add),
        (dist._make_nccl_premul_sum(1 / size), torch.float32, torch.add),
    ]:
        inputs = [of_rank(each, size, 5, dtype=dtype) for each in range(size)]
        expected = functools.reduce(fold, inputs)
        expected = expected / size if dtype is torch.float32 else expected
        strided = inputs[rank].t().contiguous().t()
        dist.all_reduce(strided, op, group)
        assert_same(strided, expected)
        at_root = inputs[rank].clone()
        dist.reduce(at_root, op=op, group=group, group_dst=size - 1)
        assert_same(at_root, expected if rank == size - 1 else inputs[rank])
        whole = inputs[rank].clone()
        reduce_scatter_single(whole[rank], whole.view(-1), op, group)
        assert_same(whole[rank], expected[rank])
        uneven = torch.empty(rank, dtype=dtype)
        dist.reduce_scatter(uneven, [row[:n] for n, row in enumerate(inputs[rank])], op, group)
        assert_same(uneven, expected[rank, :rank])


def check_transfers(group):
    rank, size = group.rank(), group.size()
    parts = [of_rank(each, 2, 3) for each in range(size)]
    own = parts[rank].clone()
    dist.broadcast(own, group=group, group_src=size - 1)
    assert_same(own, parts[-1])

    whole = torch.empty(size * 2, 3)
    own = whole[2 * rank : 2 * rank + 2].copy_(parts[rank])
    all_gather_single(whole, own, group)
    assert_same(whole, torch.cat(parts))
    uneven = [torch.empty(each, 2) for each in range(size)]
    dist.all_gather(uneven, of_rank(rank, rank, 2), group)
    assert_same(uneven, [of_rank(each, each, 2) for each in range(size)])

    rooms = [torch.empty(2, 3) for _ in range(size)] if rank == 0 else None
    dist.gather(parts[rank], rooms, group=group, group_dst=0)
    assert_same(rooms, parts if rank == 0 else None)
    if hasattr(dist, "gather_single"):
        room = whole.zero_() if rank == 0 else None
        dist.gather_single(parts[rank], room, group=group, group_dst=0)
        assert_same(whole, torch.cat(parts))
    dist.scatter(own.zero_(), parts if rank == 0 else None, group=group, group_src=0)
    assert_same(own, parts[rank])

    sent = [of_rank(10 * rank + to, to + rank, 2) for to in range(size)]
    expected = [of_rank(10 * by + rank, by + rank, 2) for by in range(size)]
    rooms = [torch.empty_like(each) for each in expected]
    dist.all_to_all(rooms, sent, group)
    assert_same(rooms, expected)
    rows, joined = [len(each) for each in sent], torch.empty_like(torch.cat(expected))
    dist.all_to_all_single(joined, torch.cat(sent), rows, rows, group)
    assert_same(joined, torch.cat(expected))

    objects = [None] * size
    dist.all_gather_object(objects, "x" * rank, group)
    assert objects == ["x" * each for each in range(size)]
    dist.barrier(group)


def test_every_collective_gives_what_one_process_computes(on_every_layout):
    join_world()
    check_reductions(dist.group.WORLD)
    check_transfers(dist.group.WORLD)
    dist.group.WORLD.monitored_barrier(timedelta(hours=1))


def check_subgroup(ranks, **options):
    group = dist.new_group(ranks, **options)
    if dist.get_rank() not in ranks:
        assert group in (dist.GroupMember.NON_GROUP_MEMBER, None)
        return
    assert dist.get_process_group_ranks(group) == ranks
    check_reductions(group)
    check_transfers(group)
    dist.destroy_process_group(group)


def test_subgroups_work_beside_a_process_set_of_the_same_ranks(on_two_hosts):
    join_world()
    check_subgroup([0, 2, 3])
    with registered([0, 2, 3], [1]):
        check_subgroup([1])
    check_subgroup([0, 2, 3])


@since(2, 13)
def test_the_ranks_of_a_subgroup_may_have_any_order(on_two_hosts):
    join_world()
    check_subgroup([3, 0, 2], sort_ranks=False)


def test_members_make_their_groups_while_the_other_ranks_are_blocked(on_two_hosts):
    rank, _ = join_world()
    if rank != 3:
        for ranks in ([0, 1], [1, 2], [0, 1, 2], [0, 2]):
            check_subgroup(ranks, use_local_synchronization=True)
    hvd.barrier()
    check_transfers(dist.new_group())  # The ranks have made different numbers of groups.


@since(2, 16)
def test_a_group_may_use_the_backend_for_one_device(on_two_ranks):
    rank, _ = join_world()
    group = dist.new_group(backend="cpu:gloo,cuda:hvd")
    assert [group._get_backend(torch.device(d)).name() for d in ("cpu", "cuda")] == ["gloo", "hvd"]
    total = torch.tensor([rank + 1])
    dist.all_reduce(total, group=group)
    assert total.item() == 3
    dist.destroy_process_group(group)


def test_a_group_has_the_short_forms_of_its_methods(on_two_ranks):
    rank, _ = join_world()
    world, own = dist.group.WORLD, torch.tensor([rank + 1])
    rooms = [own.clone(), own.clone()]
    world.allgather(rooms, own).wait()
    assert [each.item() for each in rooms] == [1, 2]
    world.allreduce(rooms[rank], op=ReduceOp.MAX).wait()
    world.broadcast(own, root=1).wait()
    assert rooms[rank].item() == own.item() == 2
    world.allreduce([own]).wait()
    world.reduce(own, 1, ReduceOp.PRODUCT).wait()
    assert own.item() == [4, 16][rank]
    world.barrier().wait()


def test_a_subgroup_may_have_another_backend(on_two_ranks):
    rank, _ = join_world()
    group = dist.new_group(backend="gloo")
    total = torch.tensor([rank + 1])
    dist.all_reduce(total, group=group)
    assert (dist.get_backend(group), total.item()) == ("gloo", 3)
    dist.destroy_process_group(group)


def test_groups_of_the_same_ranks_and_horovod_keep_their_own_order(on_two_ranks):
    rank, _ = join_world()
    twin = dist.new_group()
    first, second, third = (torch.full((3,), value) for value in (1.0, 10.0, 100.0))
    starts = [
        lambda: dist.all_reduce(first, async_op=True).wait,
        lambda: dist.all_reduce(second, group=twin, async_op=True).wait,
        lambda: functools.partial(hvd.synchronize, hvd.allreduce_async_(third, op=hvd.Sum)),
    ]
    for wait in [start() for start in starts[:: 1 if rank == 0 else -1]]:
        wait()
    assert [each[0].item() for each in (first, second, third)] == [2, 20, 200]


def test_coalesced_functional_and_sparse_forms(on_two_ranks):
    import torch.distributed._functional_collectives as functional

    rank, _ = join_world()
    world = dist.group.WORLD
    own = [of_rank(rank, 4), of_rank(rank, 2, 3)]
    both = [[of_rank(each, *like.shape) for each in range(2)] for like in own]
    assert_same(functional.all_reduce_coalesced(own, "sum", world), [a + b for a, b in both])
    gathered = functional.all_gather_into_tensor_coalesced(own, world)
    assert_same(gathered, [torch.cat(pair) for pair in both])
    scattered = functional.reduce_scatter_tensor_coalesced(own, "sum", [0, 0], world)
    assert_same(scattered, [(a + b).chunk(2)[rank] for a, b in both])
    rooms = [[torch.empty_like(each) for each in own] for _ in range(2)]
    world.allgather_coalesced(rooms, own).wait()
    assert_same(rooms, [list(each) for each in zip(*both)])
    sparse = torch.eye(3)[rank].to_sparse()
    dist.all_reduce(sparse)
    assert sparse.to_dense().tolist() == [1, 1, 0]


def test_messages_match_by_tag(on_every_rank):
    rank, size = join_world()
    after, before = (rank + 1) % size, (rank - 1) % size
    rooms = [torch.empty(3), torch.empty(3)]
    late = dist.irecv(rooms[0], before, tag=0).get_future()
    operations = [
        dist.P2POp(dist.irecv, rooms[1], before, tag=1),
        dist.P2POp(dist.isend, of_rank(rank + 10, 3), after, tag=1),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    dist.send(of_rank(rank, 3), after)
    late.wait()
    assert_same(rooms, [of_rank(before, 3), of_rank(before + 10, 3)])


def test_recv_from_any_source_names_the_sender_and_keeps_each_ones_order(on_every_layout):
    rank, size = join_world()
    if rank == 1:
        room, seen = torch.empty(2), {}
        for _ in range(5 * (size - 1)):
            sender = dist.recv(room, tag=7)
            assert room[0] == sender
            seen.setdefault(sender, []).append(room[1].item())
        assert seen == {each: list(range(5)) for each in range(size) if each != 1}
    else:
        for number in range(5):
            dist.send(torch.tensor([rank, number]).float(), 1, tag=7)
    dist.barrier()


def test_recv_from_any_source_takes_only_its_groups_messages(on_two_hosts):
    rank, _ = join_world()
    group = dist.new_group([1, 2, 3])
    room = torch.zeros(1)
    if rank == 0:
        dist.send(room + 10, 2)
    dist.barrier()
    if rank == 3:
        dist.send(room + 30, 2, group)
    if rank == 2:
        assert (dist.recv(room, group=group), room.item()) == (3, 30)
        assert (dist.recv(room), room.item()) == (0, 10)


def test_a_block_of_coalesced_calls_ends_with_all_of_them(on_two_ranks):
    rank, _ = join_world()
    total, room = torch.ones(2), torch.zeros(1)
    with dist._coalescing_manager(device=torch.device("cpu")):
        dist.irecv(room, 1 - rank)
        dist.isend(torch.tensor([rank + 1.0]), 1 - rank)
        dist.all_reduce(total)
    assert (total.tolist(), room.item()) == ([2, 2], 2 - rank)


def test_work_can_be_polled_timed_and_awaited_by_many(on_two_ranks):
    rank, _ = join_world()
    total = torch.ones(2)
    if rank == 1:
        hvd.barrier()
    work = dist.all_reduce(total, async_op=True)
    waiter = threading.Thread(target=work.wait)
    waiter.start()
    future = work.get_future()
    if rank == 0:
        assert not work.is_completed()
        assert not future.done()
        with pytest.raises(RuntimeError, match="has not finished within"):
            work.wait(timedelta(milliseconds=5))
        hvd.barrier()
    assert work.wait()
    waiter.join()
    assert work.is_completed()
    assert future.wait()[0].tolist() == total.tolist() == [2, 2]


def test_a_signal_handler_may_use_the_group_and_raise_during_a_wait(on_two_ranks):
    rank, _ = join_world()
    total = torch.ones(1)

    def handle(_, frame):
        if not frame.f_code.co_filename.endswith("timeouts.py"):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            return
        with pytest.raises(RuntimeError, match="signal handler cannot wait"):
            work.wait()
        hvd.barrier()
        dist.barrier()
        raise ValueError("from the handler")

    if rank == 0:
        work = dist.all_reduce(total, async_op=True)
        previous = signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        with pytest.raises(ValueError, match="from the handler"):
            work.wait()
        signal.signal(signal.SIGALRM, previous)
        work.wait()
    else:
        hvd.barrier()
        dist.all_reduce(total)
        dist.barrier()
    assert total.item() == 2


def test_a_callback_may_wait_for_another_future(on_two_ranks):
    join_world()

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    assert first.then(again).wait()[0].item() == 4


def test_callbacks_start_their_collectives_in_the_same_order_however_late_they_run(on_two_ranks):
    rank, _ = join_world()

    def again(future):
        return dist.all_reduce(future.value()[0] + 1000, async_op=True).get_future().wait()

    futures = []
    for number in range(6):
        future = dist.all_reduce(torch.tensor([number]), async_op=True).get_future()
        if number % 2 == rank:
            future.wait()  # So this rank runs the callback at once, and the other on its thread.
        futures.append(future.then(again))
    assert [each.wait()[0].item() for each in futures] == [4 * n + 2000 for n in range(6)]


def test_a_callback_that_comes_too_late_for_a_collective_is_refused(on_two_ranks):
    rank, _ = join_world()
    if rank == 1:
        hvd.barrier()
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    second = dist.all_reduce(total := torch.ones(1), async_op=True)
    if rank == 0:
        late = future.then(lambda _: dist.all_reduce(torch.ones(1)))
        hvd.barrier()
        with pytest.raises(RuntimeError, match="Call `then` right after `get_future`"):
            late.wait()
    second.wait()
    assert total.item() == 2


def test_a_callback_may_wait_for_a_chain_through_another_group(on_two_ranks):
    join_world()
    inner, outer = dist.new_group(), dist.new_group()

    def last(future):
        dist.all_reduce(future.value()[0], group=inner)
        return future.value()

    def second(future):
        work = dist.all_reduce(future.value()[0], group=outer, async_op=True)
        return work.get_future().then(last).wait()

    first = dist.all_reduce(torch.ones(1), group=inner, async_op=True).get_future()
    assert first.then(second).wait()[0].item() == 8


def test_waiting_for_the_last_collective_writes_the_outputs_of_all(on_two_ranks):
    rank, _ = join_world()
    table = torch.zeros(4, 2, 1)
    works = [dist.all_gather(list(row), torch.tensor([rank + 1.0]), async_op=True) for row in table]
    works[-1].wait()
    assert table.flatten().tolist() == [1, 2] * 4


def test_a_barrier_completes_more_dropped_work_than_there_are_names(on_two_ranks):
    join_world()
    table = torch.ones(2, 600)
    for column in table.t():
        dist.all_reduce(column, async_op=True)
    dist.barrier()
    assert table.eq(2).all()


def test_the_profiler_shows_each_operation_whichever_thread_ends_it(on_two_ranks):
    join_world()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        dist.broadcast(torch.ones(1), 0)
    names = sorted(each.name for each in profile.events() if each.name.startswith("hvd:"))
    assert names == ["hvd:all_reduce", "hvd:broadcast"]


def test_bad_input_is_an_error_and_the_group_goes_on(on_two_ranks):
    rank, _ = join_world()
    with pytest.raises(ValueError, match="2 x 3 elements"):
        all_gather_single(torch.empty(5), torch.ones(3))
    with pytest.raises(ValueError, match="2 equal parts"):
        dist.all_to_all_single(torch.empty(3), torch.ones(3))
    with pytest.raises(TypeError, match="BOR takes integers"):
        dist.all_reduce(torch.ones(3), ReduceOp.BOR)
    with pytest.raises(RuntimeError, match="shape"):
        all_gather_single(torch.empty(2 * rank + 2), torch.ones(rank + 1))
    with pytest.raises(RuntimeError, match="shape"):
        dist.all_reduce(torch.ones(rank + 1), async_op=True).get_future().wait()
    check_transfers(dist.group.WORLD)
