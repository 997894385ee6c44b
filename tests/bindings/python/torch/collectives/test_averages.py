"""Averages whose sums do not fit their type, beside Python's exact arithmetic."""

from fractions import Fraction

import pytest
import torch
from marks import needs_simulated_cuda, with_async_completion
from sample_tensors import INTEGERS, assert_same

import horovod.torch as hvd

# The first rides along with its round. The second is summed in float16 on a GPU too.
REPEATS = 1, 150_000


def check(rows, dtype, device="cpu", factors=(1, 1), repeats=REPEATS):
    """`rows` has the values of each rank."""
    factor = Fraction(factors[0]) * Fraction(factors[1])
    means = [sum(map(Fraction, column)) * factor / hvd.size() for column in zip(*rows)]
    means = list(map(float if dtype.is_floating_point else int, means))
    scales = {"prescale_factor": factors[0], "postscale_factor": factors[1]}
    for times in repeats:
        own = torch.tensor(rows[hvd.rank()], dtype=dtype).repeat_interleave(times).to(device)
        expected = torch.tensor(means, dtype=dtype).repeat_interleave(times)
        assert_same(hvd.allreduce(own, **scales).cpu(), expected)
        share = expected.tensor_split(hvd.size())[hvd.rank()]
        assert_same(hvd.reducescatter(own, **scales).cpu(), share)
        assert_same(hvd.allreduce_(own, **scales).cpu(), expected)


def check_integers(device, repeats):
    ranks = range(hvd.size())
    for dtype in INTEGERS:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        rows = [
            [high, low, high - r, low + r, low if r else high, high if r else low] for r in ranks
        ]
        check(rows, dtype, device, repeats=repeats if dtype in INTEGERS[::4] else (1,))
    for factors in (2, 0.5), (-1, -1), (1, 1.25):
        check([[200, 100 + rank] for rank in ranks], torch.uint8, device, factors, (1,))


def check_halves(device):
    rows = [[40960, -65504, 2**-23, 49152 * (rank < 2)] for rank in range(hvd.size())]
    for factors in (1, 1), (0.25, 4), (4, 0.25):
        check(rows, torch.float16, device, factors)


@pytest.mark.usefixtures("on_every_layout")
def test_an_average_of_integers_is_exact_up_to_the_limits_of_their_type():
    check_integers("cpu", REPEATS)


@pytest.mark.usefixtures("on_every_layout")
def test_a_float16_average_neither_overflows_nor_loses_tiny_values():
    check_halves("cpu")


@needs_simulated_cuda
@with_async_completion
@pytest.mark.usefixtures("on_two_gpus")
def test_integers_on_gpus():
    check_integers(torch.device("cuda", hvd.rank()), (1, 999))


@pytest.mark.usefixtures("on_every_layout")
def test_a_joined_rank_adds_zeros():
    if hvd.rank() > 0:
        for dtype, value in (torch.uint8, 240), (torch.float16, 49152):
            mean = hvd.allreduce(torch.full((5000,), value, dtype=dtype))
            assert set(mean.tolist()) == {value * (hvd.size() - 1) / hvd.size()}
    hvd.join()
