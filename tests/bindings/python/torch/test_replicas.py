"""The check that ranks train the same model, and the way of its report to the launcher."""

import math
import os
from unittest import mock

import pytest
import torch
from launcher_harness import TWO_HOSTS, run
from marks import needs_simulated_cuda, with_async_completion
from own_job import clean_environment, python, run_without_launcher
from torch import nn

import horovod.torch as hvd
from horovod import _native
from horovod.common.exceptions import PermanentHorovodInternalError
from horovod.torch.replicas import ReplicaCheck

STEPS = 200


@pytest.fixture
def on_three_ranks(shared_job):
    return shared_job((3,), "shm")


class Replica:
    """A model and its check. The weights change only if a test changes them."""

    def __init__(self, mode="warn", dtype=torch.float32, process_set=hvd.global_process_set):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(70, 50), nn.BatchNorm1d(50), nn.Linear(50, 1))
        self.model.to(dtype)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.5)
        self.names = {weight: name for name, weight in self.model.named_parameters()}
        self.step = 0
        with mock.patch.dict(os.environ, HOROVOD_REPLICA_CHECK=mode):
            self.check = ReplicaCheck(process_set)

    def run(self, steps):
        """Returns the reports that this rank has made."""
        reports = []
        with mock.patch.object(_native, "warn_once", lambda _, text: reports.append(text)):
            for self.step in range(self.step, self.step + steps):  # noqa: B020
                self.check.compare(self.step, name="optimizer")
                self.check.measure(self.step, self.names, self.optimizer.param_groups)
        self.step += 1
        return reports

    def expect(self, *words, steps=STEPS):
        """Without words, that no rank reports anything."""
        reports = [text for each in hvd.allgather_object(self.run(steps)) for text in each]
        assert len(reports) == bool(words), reports
        assert all(each in reports[0] for each in words), reports


@pytest.mark.usefixtures("on_every_layout")
def test_a_forgotten_broadcast_is_reported_once_in_the_first_steps_of_training():
    replica = Replica()
    torch.manual_seed(hvd.rank())
    replica.model[2].reset_parameters()
    optimizer = hvd.DistributedOptimizer(replica.optimizer, replica.model.named_parameters())
    reports = []
    for _ in range(3):
        optimizer.zero_grad()
        replica.model(torch.randn(4, 70)).sum().backward()
        reports += replica.run(1)
        optimizer.step()
    assert len(reports) == (hvd.rank() == 0)
    others = "rank 1" if hvd.size() == 2 else f"ranks 1-{hvd.size() - 1}"
    for text in reports:
        assert f"tensor '2.weight' on {others} differs from that on rank 0" in text
        assert "forgotten broadcast" in text
    replica.expect()


@pytest.mark.usefixtures("on_three_ranks")
class TestOnThreeRanks:
    @pytest.mark.parametrize("start", [2, 162])
    def test_one_changed_element_of_any_tensor_is_found_in_time(self, start):
        for name in Replica().names.values():
            replica = Replica()
            replica.expect(steps=start)
            if hvd.rank() == 2:
                replica.model.get_parameter(name).data.view(-1)[-1] += 0.01
            replica.expect(f"'{name}' on rank 2 ", "began equal")

    def test_the_first_tensor_is_named_whatever_the_order_on_other_ranks(self):
        replica = Replica()
        if hvd.rank() == 1:
            replica.names = dict(reversed(replica.names.items()))
        replica.expect()
        for weight in replica.model.parameters():
            weight.data += hvd.rank() == 1
        replica.expect("'0.weight' on rank 1 ")

    @pytest.mark.parametrize(
        ("key", "value", "words"),
        [
            ("lr", 0.25, "'lr' of group 0 on rank 1 differs from that on rank 0: it is 0.25"),
            ("lr", torch.tensor(0.25), "0.25 on rank 1 and 0.5 on rank 0"),
            ("betas", (0.9, 0.9), "'betas'[1] of group 0"),
        ],
    )
    def test_an_option_is_named_before_the_weights_that_it_has_moved(self, key, value, words):
        replica = Replica()
        replica.expect(steps=10)
        if hvd.rank() == 1:
            replica.optimizer.param_groups[0][key] = value
            replica.model[0].weight.data += 1
        replica.expect(words, "scheduler")

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
    def test_rounding_buffers_and_local_parameters_raise_no_alarm(self, dtype):
        replica = Replica(dtype=dtype)
        torch.manual_seed(hvd.rank())
        for weight in replica.model.parameters():
            weight.data *= 1 + torch.finfo(dtype).eps * torch.randint_like(weight, -1, 2)
        replica.optimizer.param_groups[0]["lr"] *= 1 + 1e-12 * hvd.rank()
        replica.optimizer.param_groups[0][f"only on {hvd.rank()}"] = 1
        replica.model[1].running_mean += hvd.rank()
        local = replica.model[2].bias
        local.data += hvd.rank()
        del replica.names[local]
        replica.expect()
        replica.model[0].weight.data.normal_()
        replica.expect("'0.weight' on ranks 1-2 ")

    def test_nan_differs_only_from_numbers(self):
        replica = Replica()
        replica.model[0].bias.data[0] = math.copysign(math.nan, hvd.rank() - 1)
        replica.expect()
        replica.model[2].bias.data[0] = math.nan if hvd.rank() == 0 else 1
        replica.expect("'2.bias' on ranks 1-2 ")

    def test_unusual_parameters_are_compared_or_skipped_and_no_random_number_is_drawn(self):
        replica = Replica()
        values = torch.arange(24.0).view(1, 2, 3, 4)
        layout = torch.channels_last if hvd.rank() else torch.contiguous_format
        phases = torch.ones(3, dtype=torch.complex64)
        replica.names = {
            values.contiguous(memory_format=layout): "strided",
            values.long(): "integers",
            values.to_sparse(): "sparse",
            torch.empty(3, device="meta"): "meta",
            torch.empty(0): "empty",
            torch.tensor(1.0): "scalar",
            nn.UninitializedParameter(): "lazy",
            torch.ones(600_001): "several chunks",
            phases: "complex",
        }
        random_state = torch.get_rng_state()
        replica.expect()
        assert torch.equal(torch.get_rng_state(), random_state)
        phases[1] += 1j * hvd.rank()
        replica.expect("'complex'")

    def test_a_rank_that_has_joined_is_left_out(self):
        replica = Replica()
        replica.expect(steps=2)
        if hvd.rank() > 0:
            assert replica.run(STEPS) == []
            replica.model[0].bias.data += hvd.rank()
            reports = replica.run(STEPS)
            assert len(reports) == (hvd.rank() == 1)
            assert all("on rank 2 differs from that on rank 1" in each for each in reports)
        hvd.join()

    def test_only_the_members_of_a_set_are_compared(self):
        members = hvd.add_process_set([1, 2])
        replica = Replica(process_set=members)
        replica.model[0].bias.data += hvd.rank()
        if members.included():
            assert len(replica.run(3)) == (hvd.rank() == 1)
        hvd.remove_process_set(members)

    def test_the_strictest_mode_of_any_rank_holds_on_all(self):
        replica = Replica(["off", "error", "warn"][hvd.rank()])
        replica.model[0].bias.data += hvd.rank()
        with pytest.raises(PermanentHorovodInternalError, match=r"'0\.bias' on ranks 1-2"):
            replica.run(5)

    def test_off_reports_nothing_and_an_unknown_mode_is_refused(self):
        replica = Replica("off")
        replica.model[0].bias.data += hvd.rank()
        replica.expect()
        with pytest.raises(ValueError, match="HOROVOD_REPLICA_CHECK is 'loud', but must be"):
            Replica("loud")


@needs_simulated_cuda
@with_async_completion
@pytest.mark.usefixtures("on_two_gpus")
def test_a_slow_gpu_delays_the_report_and_not_the_host():
    replica = Replica()
    replica.model[0].bias.data += hvd.rank()
    replica.model.cuda(hvd.rank())
    replica.optimizer.param_groups[0]["lr"] = torch.tensor(0.5).cuda(hvd.rank())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.patch.object(torch.cuda.Event, "query", return_value=hvd.rank() == 0):
            replica.expect(steps=5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize(hvd.rank())
    replica.expect("'0.bias' on rank 1 ", steps=1)


WARNS = """
from horovod import _native
init()
for _ in range(2):
    _native.warn_once("topic", f"look at {rank()}")
    barrier()
"""


@pytest.mark.parametrize("status", [0, 3])
def test_the_launcher_prints_one_warning_on_a_topic_and_repeats_it_last(status):
    source = WARNS + f"print('chatter', file=sys.stderr); barrier(); sys.exit({status})"
    result = run("-np", "4", *TWO_HOSTS, *python(source), env=clean_environment(), text=True)
    lines = result.stderr.splitlines()
    assert result.returncode == status
    repeat = lines[-2 if status else -1]  # The cause of a failure stays the very last.
    assert repeat.startswith("horovodrun: WARNING: look at ")
    assert [line for line in lines if "look at" in line] == [repeat] * 2


def test_without_a_launcher_the_warning_is_logged():
    assert run_without_launcher(WARNS).stderr.count("look at 0") == 1
