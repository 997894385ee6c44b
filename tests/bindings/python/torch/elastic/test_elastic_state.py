"""States, and `hvd.elastic.run` in a job whose ranks stay the same."""

import collections
import threading
import types
import warnings

import pytest
import torch
from marks import since
from sample_models import (
    assert_same_weights,
    combined_loss,
    distributed,
    make_model,
    own_loss,
    plain,
    train,
    trained_in_one_process,
)
from torch import nn

import horovod.torch as hvd
from horovod.common.elastic import ObjectState, State
from horovod.common.exceptions import HostsUpdatedInterrupt
from horovod.torch.elastic import TorchState
from horovod.torch.elastic import state as handlers

pytestmark = pytest.mark.usefixtures("on_two_ranks")


def object_state(**values):
    return ObjectState(hvd.broadcast_object, hvd.rank, **values)


def test_the_base_class_says_what_a_subclass_must_define():
    state = State(hvd.broadcast_object, hvd.rank)
    for method in ("save", "restore", "sync"):
        with pytest.raises(NotImplementedError, match=f"must define {method}"):
            getattr(state, method)()
    with pytest.raises(ValueError, match="has a method 'commit'"):
        TorchState(commit=0)


def test_restore_undoes_changes_in_place_again_and_again():
    state = object_state(seen=[1], loss=None)
    state.loss, state.untracked = 2 * torch.ones((), requires_grad=True), "old"
    state.commit()
    for _ in range(2):
        state.seen.append(2)
        state.loss, state.untracked = 0, "new"
        state.restore()
        assert (state.seen, state.loss, state.untracked) == ([1], 2, "new")


def test_sync_sends_the_present_values_and_saves_them():
    state = object_state(step=0)
    state.step = 10 + hvd.rank()
    state.sync()
    state.step += 5
    state.restore()
    assert state.step == 10


@pytest.mark.parametrize(
    ("changes", "skips_sync"), [((0, 1), True), ((2, 0), False), ((1, 2), False), ((0, 3), False)]
)
def test_what_any_rank_was_told_interrupts_all_after_they_have_saved(changes, skips_sync):
    state = object_state(step=0)
    state.step = 1
    state.on_hosts_updated(1, changes[hvd.rank()])
    with pytest.raises(HostsUpdatedInterrupt) as interrupt:
        state.commit()
    assert interrupt.value.skip_sync is skips_sync
    state.restore()
    assert state.step == 1
    state.check_host_updates()


def test_on_reset_drops_notices_and_calls_reset_before_the_callbacks():
    calls, state = [], object_state()
    state.reset = lambda: calls.append("reset")
    state.register_reset_callbacks([lambda: calls.append(1)])
    state.register_reset_callbacks([lambda: calls.append(2)])
    state.on_hosts_updated(1, 2)
    state.on_reset()
    state.check_host_updates()
    assert calls == ["reset", 1, 2]


@pytest.mark.parametrize(
    ("endings", "expected"),
    [
        (("removal", "removal"), [10, 11]),
        (("removal", "growth"), [10, 10]),
        (("removal", "error"), [10, 10]),
        (("error", "removal"), [0, 0]),
    ],
)
def test_the_sync_is_skipped_only_if_every_rank_may_skip_it(endings, expected):
    pending = [endings[hvd.rank()]]

    @hvd.elastic.run
    def work(state, offset):
        if not pending:
            return hvd.allgather_object(state.value)
        state.value = offset + hvd.rank()
        hvd.barrier()
        if (ending := pending.pop()) == "error":
            raise hvd.HorovodInternalError("by the script")
        raise HostsUpdatedInterrupt(skip_sync=ending == "removal")

    assert work(object_state(value=0), offset=10) == expected


PERMANENT = {
    "Mismatched ALLREDUCE": lambda: hvd.allreduce(torch.ones(1 + hvd.rank())),
    "only supports AVERAGE": lambda: hvd.reducescatter(torch.ones(2), op=hvd.Max),
    "Mismatched tensor names": lambda: hvd.broadcast_parameters({hvd.rank(): torch.ones(1)}, 0),
    "has not been initialized": lambda: (hvd.shutdown(), hvd.barrier()),
}


@pytest.mark.parametrize("cause", PERMANENT)
def test_an_error_that_no_retry_can_mend_is_raised(cause):
    attempts = []

    @hvd.elastic.run
    def work(state):
        assert not attempts
        attempts.append(1)
        PERMANENT[cause]()

    with pytest.raises(hvd.HorovodInternalError, match=cause):
        work(object_state())
    hvd.init()


def test_a_torch_state_restores_in_place_and_its_snapshot_stays_whole():
    model, optimizer = distributed()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    state = TorchState(model, optimizer, scheduler=scheduler, step=0)
    train(model, optimizer, own_loss, range(2))
    state.commit()
    for _ in range(2):
        train(model, optimizer, own_loss, [9])
        scheduler.step()
        state.restore()
    assert (state.model, state.optimizer, state.scheduler) == (model, optimizer, scheduler)
    assert scheduler.last_epoch == 0
    train(model, optimizer, own_loss, range(2, 5))
    assert_same_weights(model, trained_in_one_process())


def test_a_restore_before_the_first_commit_gives_the_synced_values():
    model, optimizer = plain()
    state = TorchState(model, optimizer, teacher=make_model(seed=5 + hvd.rank()))
    if hvd.rank() == 0:
        train(model, optimizer, combined_loss, range(2))
    state.sync()
    train(model, optimizer, own_loss, [9])
    state.restore()
    train(model, optimizer, combined_loss, range(2, 5))
    assert_same_weights(model, trained_in_one_process())
    assert_same_weights(state.teacher, make_model(seed=5))


def test_a_sync_that_fails_half_way_goes_back_to_each_ranks_own_values():
    class Failing:
        def state_dict(self):
            return hvd.rank()

        def load_state_dict(self, rank):
            if failures and failures.pop():
                raise hvd.HorovodInternalError("half-way")

    failures = [True]
    state = TorchState(make_model(seed=9), last=Failing(), step=0)
    state.model.load_state_dict(make_model(hvd.rank()).state_dict())  # As from a checkpoint.
    state.step = hvd.rank()
    with pytest.raises(hvd.HorovodInternalError, match="half-way"):
        state.sync()
    assert_same_weights(state.model, make_model(0))
    state.restore()
    assert_same_weights(state.model, make_model(hvd.rank()))
    assert state.step == hvd.rank()


def test_sparse_momentum_is_synced_and_the_next_gradient_stays_sparse():
    def make():
        torch.manual_seed(0)
        table = nn.Embedding(5, 2, sparse=True)
        return table, torch.optim.SGD(table.parameters(), lr=0.1, momentum=0.9)

    def loss_of(table, step):
        return table(torch.tensor([step])).square().sum()

    (table, optimizer), (reference, its_optimizer) = make(), make()
    if hvd.rank() == 0:
        train(table, optimizer, loss_of, [0])
    TorchState(table, optimizer).sync()
    train(table, optimizer, loss_of, [1])
    train(reference, its_optimizer, loss_of, [0, 1])
    assert table.weight.grad.is_sparse
    assert_same_weights(table, reference)


def test_objects_inside_containers_are_updated_in_place():
    (first, optimizer), second = plain(), make_model(hvd.rank())
    pair = collections.namedtuple("Pair", "model steps")(second, [hvd.rank()])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    state = TorchState(models=[first, pair], tools={"a": (optimizer,), "b": [scheduler]})
    state.sync()
    train(first, optimizer, own_loss, [9])
    scheduler.step()
    nn.init.zeros_(second[0].weight)
    state.models.append(make_model())
    state.restore()
    assert state.models == [first, (second, [0])]
    assert state.tools == {"a": (optimizer,), "b": [scheduler]}
    assert scheduler.last_epoch == 0
    assert_same_weights(second, make_model(0))
    train(first, optimizer, combined_loss)
    assert_same_weights(first, trained_in_one_process())


def test_restored_views_still_share_their_memory():
    whole = torch.zeros(4)
    state = TorchState(whole=whole, half=whole[2:], other=torch.zeros(1))
    state.other += 1
    state.restore()
    state.half += 1
    assert (state.whole.tolist(), state.other.tolist()) == ([0, 0, 1, 1], [0])


def test_later_attributes_are_tracked_unless_they_are_private():
    state = TorchState()
    state.best, state.teacher, state._own = 1, make_model(0), 1
    state.commit()
    state.best, state.newer, state._own = 2, 2, 2
    nn.init.zeros_(state.teacher[0].weight)
    state.restore()
    assert (state.best, hasattr(state, "newer"), state._own) == (1, False, 2)
    assert_same_weights(state.teacher, make_model(0))


def test_a_rank_that_lacks_an_attribute_gets_it_bound_to_its_own_objects():
    def add_tools(state):
        state.optimizer = torch.optim.SGD(state.model.parameters(), 0.1, momentum=0.9)
        state.schedulers = [torch.optim.lr_scheduler.ExponentialLR(state.optimizer, 0.5)]
        state.teacher, state.done = make_model(7), 0

    def go_on(state, steps):
        for _ in range(steps):
            train(state.model, state.optimizer, combined_loss, [state.done])
            state.schedulers[0].step()
            state.done += 1

    model, reference = make_model(hvd.rank()), types.SimpleNamespace(model=make_model(0))
    state = TorchState(model)
    if hvd.rank() == 0:
        add_tools(state)
        go_on(state, 2)
    state.sync()
    go_on(state, 1)
    state.restore()
    go_on(state, 3)
    add_tools(reference)
    go_on(reference, 5)
    assert_same_weights(model, reference.model)
    assert_same_weights(state.teacher, make_model(7))


@pytest.mark.parametrize("owners", [[0], [1], [0, 1]])
def test_what_cannot_be_copied_stays_local_with_one_warning(owners):
    writer, nested = (threading.Lock() if hvd.rank() in owners else "none" for _ in range(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        state = TorchState(writer=writer, logs={"files": (nested, hvd.rank())})
        for _ in range(2):
            state.sync()
            state.commit()
            state.restore()
        assert (state.writer, state.logs) == (writer, {"files": (nested, 0)})
        state.writer = writer = threading.Lock() if hvd.rank() in owners else "none"
        state.restore()
        assert state.writer is writer
    labels = [str(each.message).split(",")[0] for each in caught]
    assert labels == ["state.writer", "state.logs['files'][0]"] * (hvd.rank() in owners)


@pytest.mark.parametrize("wrap", ["DistributedOptimizer", "ShardedOptimizer"])
def test_a_restore_drops_a_parameter_group_that_was_added_since(wrap):
    model = make_model()
    optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    state = TorchState(model, getattr(hvd, wrap)(optimizer))
    for _ in range(2):
        state.restore()
        model.zero_grad()
        state.optimizer.add_param_group({"params": model[3].parameters()})
        train(model, state.optimizer, own_loss)
    assert_same_weights(model, trained_in_one_process())


def test_assigning_a_model_saves_it():
    state = TorchState(make_model(0))
    state.model = other = make_model(1)
    other.load_state_dict(make_model(2).state_dict())
    state.restore()
    assert state.model is other
    assert_same_weights(other, make_model(1))


def test_a_script_may_register_a_handler_of_its_own():
    class ListHandler(handlers.StateHandler):
        def save(self):
            self.saved = list(self.value)

        def restore(self):
            self.value[:] = self.saved

        def sync(self):
            self.value[:] = hvd.broadcast_object(self.value)

    usual, items = handlers.get_handler_registry(), [hvd.rank()]
    handlers.set_handler_registry([(list, ListHandler), *usual])
    state = TorchState(items=items)
    handlers.set_handler_registry(usual)
    items.append(7)
    state.restore()
    state.sync()
    assert state.items is items
    assert items == [0]


@pytest.mark.parametrize("moment", ["between passes", "in backward", "before step", "after step"])
@pytest.mark.parametrize("options", [{}, {"groups": 2}])
def test_an_error_on_one_rank_leaves_nothing_of_its_step_behind(moment, options):
    model, optimizer = distributed(backward_passes_per_step=2, **options)
    failures = [moment] if hvd.rank() == 1 else []

    def reach(now, step):
        if step == 2 and now in failures:
            raise hvd.HorovodInternalError(failures.pop())

    @hvd.elastic.run
    def work(state):
        while state.step < 5:
            (own_loss(model, state.step) / 2).backward()
            reach("between passes", state.step)
            hook = model[0].weight.register_hook(lambda _: reach("in backward", state.step))
            try:
                (own_loss(model, state.step) / 2).backward()
            finally:
                hook.remove()
            reach("before step", state.step)
            optimizer.step()
            reach("after step", state.step)
            optimizer.zero_grad()  # Last, so that it hides no gradient of the failed step.
            state.step += 1
            state.commit()

    work(TorchState(model, optimizer, step=0))
    assert not failures
    assert_same_weights(model, trained_in_one_process())


def test_the_rank_that_fails_in_backward_lends_no_zeros_to_the_others_step():
    model, optimizer = distributed()
    steps, attempts = [], []

    def fail(_):
        raise hvd.HorovodInternalError("in backward")

    @hvd.elastic.run
    def work(state):
        attempts.append(1)
        if len(attempts) == 1:
            if hvd.rank() == 1:
                model[0].weight.register_hook(fail)
            train(model, optimizer, own_loss, [0])
            steps.append(1)
            state.commit()

    work(TorchState(model, optimizer))
    assert steps == []
    assert_same_weights(model, make_model())


@since(2, 3)
def test_a_plain_optimizer_and_a_scaler_forget_the_failed_step_too():
    model, optimizer = plain()
    scaler, failures = torch.amp.GradScaler("cpu"), [2]

    @hvd.elastic.run
    def work(state):
        while state.step < 5:
            scaler.scale(combined_loss(model, state.step)).backward()
            scaler.unscale_(optimizer)
            if state.step in failures:
                raise hvd.HorovodInternalError(failures.pop())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            state.step += 1
            state.commit()

    work(TorchState(model, optimizer, scaler=scaler, step=0))
    assert_same_weights(model, trained_in_one_process())


def test_an_optimizer_follows_its_process_set_across_a_reset():
    members = hvd.add_process_set([0])
    model, optimizer = distributed(process_set=members)

    @hvd.elastic.run
    def work(state):
        if members.process_set_id is not None:
            raise HostsUpdatedInterrupt(skip_sync=True)
        hvd.add_process_set(members)
        train(model, optimizer, own_loss)
        hvd.remove_process_set(members)

    members.ranks = [1]  # As when the two processes trade ranks.
    work(object_state())
    assert_same_weights(model, trained_in_one_process(own_loss))


@pytest.mark.usefixtures("on_two_ranks")
def test_a_parameter_that_only_the_optimizer_has_is_synced_and_rolled_back():
    model, scale = torch.nn.Linear(1, 1), torch.nn.Parameter(torch.tensor([1.0 + hvd.rank()]))
    state = hvd.elastic.TorchState(model, torch.optim.SGD([*model.parameters(), scale], 0.1))
    state.sync()
    assert scale.item() == 1
    scale.detach().add_(5)
    state.restore()
    assert scale.item() == 1
