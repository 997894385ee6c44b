"""reducescatter in both its forms."""

import pytest
import torch
from sample_tensors import DTYPES, INTEGERS, LAYOUTS, assert_same, sample, samples

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_layout")


def own_share(whole):
    return whole.tensor_split(hvd.size())[hvd.rank()]


def check_both_forms(tensor, whole, **options):
    original = tensor.clone()
    assert_same(hvd.reducescatter(tensor, **options), own_share(whole))
    assert_same(hvd.synchronize(hvd.reducescatter_async(tensor, **options)), own_share(whole))
    assert_same(tensor, original)


def test_sums_of_any_type():
    for dtype in DTYPES:
        whole = samples((7, 3), dtype).double().sum(0).to(dtype)
        check_both_forms(sample(hvd.rank(), (7, 3), dtype), whole, op=hvd.Sum)


def test_the_first_ranks_get_the_rows_that_are_left_over():
    for shape in [(0,), (1,), (2, 0), (5, 2), (12,), (1_000_003,)]:
        check_both_forms(sample(hvd.rank(), shape), samples(shape).sum(0), op=hvd.Sum)


def test_ranks_may_hold_their_values_under_different_strides():
    shape = (5, 3, 4, 2)
    for layout in LAYOUTS:
        arrange = LAYOUTS[layout if hvd.rank() == 1 else "contiguous"]
        check_both_forms(arrange(sample(hvd.rank(), shape)), samples(shape).sum(0), op=hvd.Sum)


def test_the_default_is_the_average_which_truncates_integers():
    result = hvd.reducescatter(sample(hvd.rank(), (11,)))
    torch.testing.assert_close(result, own_share(samples((11,)).mean(0)))
    for dtype in INTEGERS:
        whole = samples((33,), dtype).double().mean(0).trunc().to(dtype)
        check_both_forms(sample(hvd.rank(), (33,), dtype), whole)


def test_scaling_at_any_size():
    for shape in [(5,), (1_000_003,)]:
        options = {"op": hvd.Sum, "prescale_factor": 0.5, "postscale_factor": -6}
        check_both_forms(sample(hvd.rank(), shape), -3 * samples(shape).sum(0), **options)


def test_compression_rounds_and_restores_the_type():
    tensor = torch.full((hvd.size(),), 1 + 2**-12, dtype=torch.float64)
    result = hvd.reducescatter(tensor, None, hvd.Compression.fp16, hvd.Sum)
    assert_same(result, torch.tensor([hvd.size()], dtype=torch.float64))
