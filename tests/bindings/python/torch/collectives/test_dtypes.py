"""The rarer types, and the edges of the common ones."""

import pytest
import torch
from sample_tensors import INTEGERS, assert_same, complex_sample, sample

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_layout")

# Old versions of PyTorch lack some.
RARE_NAMES = ["uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "complex32"]
RARE = [getattr(torch, name) for name in RARE_NAMES if hasattr(torch, name)]


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128, *RARE], ids=str)
def test_every_collective_keeps_the_type(dtype):
    # Few of PyTorch's own operations take these types, so values are handled in another.
    plain, size, own = (
        torch.complex64 if dtype.is_complex else torch.float32,
        hvd.size(),
        hvd.rank(),
    )
    bits = [sample(rank, (size, 5), torch.bool).to(plain) for rank in range(size)]
    inputs = torch.stack(bits) * (1 - 2j if dtype.is_complex else 1)
    tensor = inputs[own].to(dtype)
    sent = hvd.send_async(tensor, (own + 1) % size)
    for result, expected in [
        (hvd.allreduce(tensor, op=hvd.Sum), inputs.sum(0)),
        (hvd.allreduce_(inputs[own].clone().to(dtype), op=hvd.Sum), inputs.sum(0)),
        (hvd.grouped_allreduce([tensor], op=hvd.Product)[0], inputs.prod(0)),
        (hvd.allgather(tensor), inputs.flatten(0, 1)),
        (hvd.allgather(tensor[:0]), inputs[0, :0]),
        (hvd.broadcast(tensor, 1), inputs[1]),
        (hvd.alltoall(tensor), inputs[:, own]),
        (hvd.reducescatter(tensor, op=hvd.Sum), inputs.sum(0)[own : own + 1]),
        (hvd.recv(torch.empty_like(tensor), (own - 1) % size), inputs[own - 1]),
    ]:
        assert result.dtype is dtype
        assert_same(result.to(plain), expected)
    hvd.synchronize(sent)


def test_a_lazily_conjugated_tensor_is_averaged_with_its_gradient():
    inputs = torch.stack([complex_sample(rank, (7,)) for rank in range(hvd.size())])
    tensor = inputs[hvd.rank()].clone().requires_grad_()
    result = hvd.allreduce(tensor.conj(), prescale_factor=2)
    torch.testing.assert_close(result, 2 * inputs.mean(0).conj())
    result.backward(inputs[hvd.rank()])
    torch.testing.assert_close(tensor.grad, 2 * inputs.mean(0).conj())


def test_integer_sums_wrap():
    for dtype in INTEGERS:
        limits = torch.iinfo(dtype)
        expected = (limits.max * hvd.size() - limits.min) % 2**limits.bits + limits.min
        assert hvd.allreduce(torch.tensor(limits.max, dtype=dtype), op=hvd.Sum).item() == expected


def test_each_scaling_of_integers_truncates_toward_zero():
    result = hvd.allreduce(
        torch.tensor([3, -3]), None, None, hvd.Compression.none, hvd.Sum, 0.5, 0.9
    )
    assert result.tolist() == [hvd.size() - 1, 1 - hvd.size()]


def test_min_and_max_pass_nan_on():
    tensor = torch.tensor([float("nan") if rank == hvd.rank() else 1 for rank in range(hvd.size())])
    assert hvd.allreduce(tensor, op=hvd.Min).isnan().all()
    assert hvd.allreduce(tensor, op=hvd.Max).isnan().all()


def test_bfloat16_beside_float32_is_rounded_alike_on_all_ranks():
    def input_of(rank):
        values = torch.rand(1000, generator=torch.Generator().manual_seed(rank))
        return torch.cat([values, torch.tensor([1e30, -1e30])]).bfloat16()

    inputs, own = torch.stack(list(map(input_of, range(hvd.size())))), input_of(hvd.rank())
    pending = [
        (hvd.allreduce_async(own, op=hvd.Sum), inputs.double().sum(0).bfloat16()),
        (hvd.allreduce_async(own.float(), op=hvd.Sum), inputs.double().sum(0).float()),
        (hvd.allreduce_async(own), inputs.double().mean(0).bfloat16()),
        (hvd.broadcast_async(own, 1), inputs[1]),
        (hvd.allgather_async(own), inputs.flatten()),
    ]
    for handle, expected in pending:
        result = hvd.synchronize(handle)
        torch.testing.assert_close(result, expected)
        assert_same(hvd.broadcast(result, 0), result)
