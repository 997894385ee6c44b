"""Every type and memory layout arrives as it was sent, or is refused."""

import ml_dtypes
import numpy as np
import pytest

import horovod.numpy as hvd

pytestmark = pytest.mark.usefixtures("on_numpy")

NUMBERS = [*"bBhHiIlLqQefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ">i2", ">f8", ">c8"]
RECORD = [("id", ">u2"), ("at", "M8[s]"), ("pair", "f4", (2,)), ("tag", "U2")]
OTHERS = ["S3", "U5", ">U2", "M8[ms]", "m8[D]", "g", "G", ml_dtypes.int4, RECORD]


def sample(rank, dtype, shape):
    """Small whole numbers, whose sums are exact in every type."""
    count = int(np.prod(shape))
    return ((np.arange(count) + rank) % 4).reshape(shape).astype(dtype)


def unaligned(array):
    memory = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    memory[...] = array
    return memory


def writable_forms(array):
    """Copies with other memory layouts."""
    yield array.copy()
    yield unaligned(array)
    if array.ndim:
        yield array.copy(order="F")
        yield array[::-1].copy()[::-1]
        yield np.repeat(array, 2, axis=0)[::2]


def forms(array):
    yield from writable_forms(array)
    yield np.broadcast_to(array, array.shape)  # This one is read-only.


def assert_same(result, expected, dtype):
    expected = np.asarray(expected).astype(dtype)
    assert (type(result), result.dtype, result.shape) == (np.ndarray, dtype, expected.shape)
    assert np.all(result == expected), (result, expected)
    assert result.flags.writeable


def test_reductions_keep_each_numeric_type():
    rank, size = hvd.rank(), hvd.size()
    for dtype in map(np.dtype, NUMBERS):
        for shape in (), (0,), (3, 0), (5, 2):
            total = sum(sample(each, int, shape) for each in range(size))
            own = np.asarray(sample(rank, dtype, shape))
            for array in forms(own):
                assert_same(hvd.allreduce(array, op=hvd.Sum), total, dtype)
                if shape:
                    share = np.array_split(total, size)[rank]
                    assert_same(hvd.reducescatter(array, op=hvd.Sum), share, dtype)
            for array in writable_forms(own):
                assert hvd.allreduce_(array, op=hvd.Sum) is array
                assert_same(array, total, dtype)


def test_booleans_and_the_ends_of_the_ranges():
    flags = np.array([True, False, hvd.rank() == 0])
    assert_same(hvd.allreduce(flags, op=hvd.Max), [True, False, True], bool)
    assert_same(hvd.allreduce(flags, op=hvd.Min), [True, False, False], bool)
    assert hvd.allreduce(np.uint64(2**64 - 1 - hvd.rank()), op=hvd.Max) == 2**64 - 1
    assert hvd.allreduce(np.float16(60000)) == np.float16(60000)
    assert hvd.allreduce(1j * hvd.rank()) == pytest.approx(0.5j * (hvd.size() - 1))


def test_data_movement_keeps_every_type():
    rank, size = hvd.rank(), hvd.size()
    following, previous = (rank + 1) % size, (rank - 1) % size
    for dtype in map(np.dtype, [bool, *NUMBERS, *OTHERS]):
        for shape in (), (0,), (size, 0), (2 * size, 3):
            everybody = [np.asarray(sample(each, dtype, shape)) for each in range(size)]
            for array in forms(everybody[rank]):
                assert_same(hvd.broadcast(array, 1), everybody[1], dtype)
                if shape:
                    rows = [each[:count] for count, each in enumerate(everybody)]
                    assert_same(hvd.allgather(array[:rank]), np.concatenate(rows), dtype)
                    parts = [np.split(each, size)[rank] for each in everybody]
                    assert_same(hvd.alltoall(array), np.concatenate(parts), dtype)
            for array in writable_forms(everybody[rank]):
                hvd.send(array, following)
                assert hvd.recv(array, previous) is array
                assert_same(array, everybody[previous], dtype)
                assert hvd.broadcast_(array, 1) is array
                assert_same(array, everybody[0], dtype)


def test_each_rank_keeps_its_own_byte_order():
    dtype = np.dtype(">f4" if hvd.rank() else "<f4")
    assert_same(hvd.allreduce(np.ones(2, dtype), op=hvd.Sum), [hvd.size()] * 2, dtype)


def test_what_cannot_be_sent_or_reduced_is_refused():
    for array in np.array([None, 1]), np.zeros(2, [("x", object)]):
        with pytest.raises(TypeError, match="holds references"):
            hvd.allgather(array)
    with pytest.raises(TypeError, match="lose its mask"):
        hvd.allreduce(np.ma.array([1.0, 2.0], mask=[0, 1]))
    for dtype in OTHERS:
        with pytest.raises(TypeError, match="cannot be reduced"):
            hvd.allreduce(np.zeros(2, dtype))


@pytest.mark.parametrize(
    "pair",
    [
        ("f4", "i4"),
        ("M8[s]", "M8[ms]"),
        ("S4", "U1"),
        ("U2", "U3"),
        ("m8[s]", "i8"),
        (">U1", "<U1"),
    ],
    ids="-".join,
)
def test_ranks_whose_types_differ_all_get_an_error(pair):
    own = np.zeros(hvd.size(), pair[hvd.rank() == 1])
    for call in (
        lambda: hvd.broadcast(own, 0),
        lambda: hvd.allgather(own),
        lambda: hvd.synchronize(hvd.allgather_async(own)),
        lambda: hvd.alltoall(own),
    ):
        with pytest.raises(hvd.HorovodInternalError, match="Mismatched") as caught:
            call()
        assert str(own.dtype) in str(caught.value) or pair == ("m8[s]", "i8")
    if hvd.rank() == 0:
        hvd.send(own, 1)
    elif hvd.rank() == 1:
        with pytest.raises(hvd.HorovodInternalError, match="Mismatched"):
            hvd.recv(own, 0)
    assert hvd.allreduce(1, op=hvd.Sum) == hvd.size()


def test_a_float_of_8_bits_does_not_pass_for_float32():
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched"):
        hvd.allreduce(np.ones(2, ml_dtypes.float8_e4m3fn if hvd.rank() else np.float32))
