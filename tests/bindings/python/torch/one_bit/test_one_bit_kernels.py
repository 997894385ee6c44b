"""The native packing and unpacking, with every instruction set that this processor has."""

import itertools

import numpy as np
import pytest
import torch
from one_bit_reference import BLOCK, sign_compress
from one_bit_training import draw

from horovod import _native
from horovod.torch.one_bit import kernels

LENGTHS = 1, 3, 7, 8, 9, 15, 17, 31, 33, 63, 511, 512, 513, 1024, 2047, 2563
PACKET = np.dtype([("signs", np.uint8, BLOCK // 8), ("scale", "<f4")])

pytestmark = pytest.mark.parametrize("length", LENGTHS)


@pytest.fixture
def instruction_sets():
    yield iter(map(_native.one_bit_use_instruction_set, itertools.count()).__next__, None)
    _native.one_bit_use_instruction_set(1000)


def pack_with_numpy(values):
    padded = np.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
    packets = np.zeros(len(padded), PACKET)
    packets["signs"] = np.packbits(padded < 0, axis=1, bitorder="little")
    packets["scale"] = np.abs(sign_compress(values)[::BLOCK])
    return torch.from_numpy(packets.view(np.uint8).reshape(len(padded), -1))


def assert_packs(packets, error, wanted):
    actual, expected = (each.numpy().view(PACKET) for each in (packets, pack_with_numpy(wanted)))
    np.testing.assert_array_equal(actual["signs"], expected["signs"])
    np.testing.assert_allclose(actual["scale"], expected["scale"], rtol=1e-5)
    np.testing.assert_allclose(error, wanted - sign_compress(wanted), atol=1e-5)


def test_packing_is_packbits_and_keeps_the_remainder(length, instruction_sets):
    gradient, factor, momentum, error = draw(length, [length] * 4)
    wanted = ((0.75 * momentum + 0.25 * (gradient * factor)).clamp(-1, 1) + error).numpy()
    for _ in instruction_sets:
        # Unaligned, and between guards.
        room = torch.cat([torch.ones(1), error, torch.ones(16)])
        packets = kernels.new_packets(kernels.blocks_in(length))
        kernels.pack(gradient, factor, momentum, room[1:-16], packets, 0.75, 1.0)
        assert_packs(packets, room[1:-16], wanted)
        assert room[0] == 1
        assert (room[-16:] == 1).all()


def test_combining_packs_the_mean_of_the_senders(length, instruction_sets):
    *senders, error = (each.numpy() for each in draw(length, [length] * 4))
    received = torch.stack([pack_with_numpy(each) for each in senders]).repeat(1, 2, 1)
    blocks = kernels.blocks_in(length)
    wanted = np.mean([sign_compress(each) for each in senders], axis=0) + error
    for _ in instruction_sets:
        left, packets = torch.tensor(error), kernels.new_packets(blocks)
        kernels.combine(received[:, blocks:], left, packets)
        assert_packs(packets, left, wanted)


def test_what_moves_weights_rounds_each_operation_as_numpy_does(length, instruction_sets):
    values, old, start = (each.numpy() for each in draw(length, [length] * 3))
    new, single = sign_compress(values).astype(np.float32), np.float32
    inferred = (new - old * single(0.9)) * single(1 / (1 - 0.9))
    fresh = start**2 * single(0.99) + inferred * inferred * single(1 - 0.99)
    second = start**2 * single(0.99) + values * values * single(1 - 0.99)
    for _ in instruction_sets:
        packets, momentum, weights = pack_with_numpy(values), torch.tensor(old), torch.tensor(start)
        variance = torch.tensor(start**2)
        assert kernels.track_variance(packets, momentum, variance, (0.9, 0.99)) == fresh.min()
        np.testing.assert_array_equal(variance, fresh)

        kernels.descend(packets, momentum, weights, 0.99, 0.3)
        np.testing.assert_array_equal(momentum, new)
        np.testing.assert_array_equal(weights, start * single(0.99) - new * single(0.3))

        mean, variance = torch.tensor(old), torch.tensor(start**2)
        factor = kernels.update_moments(torch.tensor(values), mean, variance, (0.9, 0.99), 1, 1e-3)
        np.testing.assert_array_equal(mean, old * single(0.9) + values * single(1 - 0.9))
        root = np.sqrt(second * single(1 / (1 - 0.99)))
        np.testing.assert_array_equal(factor, 1 / (root + single(1e-3)))
    expected = np.square(values, dtype=np.float64).sum()
    assert kernels.sum_of_squares(torch.tensor(values)) == pytest.approx(expected, rel=1e-12)


def test_a_block_of_zeros_does_not_count_for_the_least_variance(length):
    values = np.concatenate([np.zeros(BLOCK), np.ones(length)])
    momentum, variance = torch.zeros(len(values)), torch.ones(len(values))
    assert kernels.track_variance(pack_with_numpy(values), momentum, variance, (0.5, 0.5)) == 2.5


def test_memory_of_another_size_is_refused(length):
    packets = kernels.new_packets(kernels.blocks_in(length))
    with pytest.raises(ValueError, match=f"found torch.float32 of shape .{length + 1}"):
        kernels.descend(packets, torch.zeros(length), torch.zeros(length + 1), 1, 1)
