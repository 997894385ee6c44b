"""Wrong calls get an error that names the cause, and the job stays usable."""

import re
import threading

import pytest
import torch

import horovod.torch as hvd

pytestmark = pytest.mark.usefixtures("on_every_rank")

# The call, given whether this rank is the odd one, and what every rank's message has to say.
MISMATCHES = {
    "allreduce shape": (
        lambda odd: hvd.allreduce(torch.ones((3, 2) if odd else (2, 3)), name="culprit"),
        ["Mismatched ALLREDUCE tensor shapes", "[3, 2]", "[2, 3]"],
    ),
    "broadcast shape": (
        lambda odd: hvd.broadcast(torch.ones(5 if odd else 4), 0, name="culprit"),
        ["Mismatched BROADCAST tensor shapes", "[5]", "[4]"],
    ),
    "allgather shape": (
        lambda odd: hvd.allgather(torch.ones(2, 5 if odd else 4), name="culprit"),
        ["Mismatched ALLGATHER tensor shapes", "5]", "4]"],
    ),
    "allgather dimensions": (
        lambda odd: hvd.allgather(torch.ones((2, 1) if odd else (2,)), name="culprit"),
        ["Mismatched ALLGATHER tensor shapes"],
    ),
    "alltoall shape": (
        lambda odd: hvd.alltoall(torch.ones(6, 5 if odd else 4), name="culprit"),
        ["Mismatched ALLTOALL tensor shapes", "5]", "4]"],
    ),
    "reducescatter shape": (
        lambda odd: hvd.reducescatter(torch.ones(5 if odd else 4), name="culprit"),
        ["Mismatched REDUCESCATTER tensor shapes", "[5]", "[4]"],
    ),
    "shape in a group": (
        lambda odd: hvd.grouped_allreduce([torch.ones(1), torch.ones(1 + odd)], name="culprit"),
        ["Mismatched ALLREDUCE tensor shapes", "tensor 2 of 2"],
    ),
    "length of a group": (
        lambda odd: hvd.grouped_allgather([torch.ones(1)] * (1 + odd), name="culprit"),
        ["Mismatched numbers of tensors"],
    ),
    "type": (
        lambda odd: hvd.allreduce(torch.ones(2).to(torch.int32 if odd else None), name="culprit"),
        ["Mismatched data types", "int32", "float32"],
    ),
    "reduction": (
        lambda odd: hvd.allreduce(torch.ones(2), name="culprit", op=hvd.Max if odd else hvd.Sum),
        ["Mismatched reduction operation", "max", "sum"],
    ),
    "scale": (
        lambda odd: hvd.allreduce(torch.ones(2), name="culprit", prescale_factor=2.5 if odd else 1),
        ["Mismatched prescale and/or postscale factors", "2.5"],
    ),
    "root": (
        lambda odd: hvd.broadcast(torch.ones(2), 1 if odd else 0, name="culprit"),
        ["Mismatched BROADCAST root ranks"],
    ),
}


def assert_job_is_usable():
    assert hvd.allreduce(torch.ones(()), name="culprit", op=hvd.Sum).item() == hvd.size()
    assert hvd.allreduce(torch.ones(()), op=hvd.Sum).item() == hvd.size()


def assert_mismatch(call, phrases):
    with pytest.raises(hvd.HorovodInternalError) as error:
        call()
    message = str(error.value)
    assert [phrase for phrase in phrases if phrase.lower() not in message.lower()] == [], message
    assert re.search(r"ranks? 0\b", message)
    assert re.search(r"ranks? 1\b", message)
    assert_job_is_usable()


@pytest.mark.parametrize("kind", MISMATCHES)
def test_a_mismatch_names_the_tensor_the_ranks_and_the_difference(kind):
    call, phrases = MISMATCHES[kind]
    assert_mismatch(lambda: call(hvd.rank() == 1), ["culprit", *phrases])
    # Again, now that the other ranks' version is in the cache.
    call(False)
    assert_mismatch(lambda: call(hvd.rank() == 1), ["culprit", *phrases])


def test_different_unnamed_collectives_are_a_mismatch():
    collective = hvd.allgather if hvd.rank() == 1 else hvd.allreduce
    phrases = ["Mismatched operations", "allgather", "allreduce"]
    assert_mismatch(lambda: collective(torch.ones(2)), phrases)


def test_a_mismatch_spares_the_operations_around_it():
    before = hvd.allreduce_async(torch.ones(()), op=hvd.Sum)
    wrong = hvd.allreduce_async(torch.ones(hvd.rank() + 1))
    after = hvd.allreduce_async(torch.ones(()), op=hvd.Sum)
    assert hvd.synchronize(after).item() == hvd.size()
    with pytest.raises(hvd.HorovodInternalError, match="Mismatched ALLREDUCE tensor shapes"):
        hvd.synchronize(wrong)
    assert hvd.synchronize(before).item() == hvd.size()


def test_a_scalar_cannot_be_exchanged():
    with pytest.raises(hvd.HorovodInternalError, match="rank-zero tensor"):
        hvd.alltoall(torch.ones(()))
    assert_job_is_usable()


def test_an_object_that_cannot_be_pickled_leaves_nobody_waiting():
    obj = threading.Lock() if hvd.rank() == 1 else None
    error, cause = (TypeError, "pickle") if obj else (hvd.HorovodInternalError, "Rank 1 .* pickle")
    with pytest.raises(error, match=cause):
        hvd.broadcast_object(obj, 1)
    with pytest.raises(error, match=cause):
        hvd.allgather_object(obj)
    assert_job_is_usable()


def alltoall(splits):
    return hvd.alltoall(torch.ones(7), splits)


REFUSALS = {
    "no tensor": (lambda: hvd.allreduce([1.0]), TypeError, "Expected a torch.Tensor, not list"),
    "complex": (
        lambda: hvd.allreduce(torch.tensor(1j), op=hvd.Max),
        ValueError,
        "complex64 is not",
    ),
    "sparse": (lambda: hvd.allgather(torch.eye(2).to_sparse()), NotImplementedError, "sparse_coo"),
    "device": (lambda: hvd.allreduce(torch.ones(1, device="meta")), NotImplementedError, "'meta'"),
    "root too large": (lambda: hvd.broadcast(torch.ones(1), 3), ValueError, "(?i)invalid root"),
    "negative root": (lambda: hvd.broadcast_object(None, -1), ValueError, "(?i)invalid root"),
    "quantized": (
        lambda: hvd.allreduce(torch.empty(1, dtype=torch.quint8)),
        ValueError,
        "Tensor type .* is not supported",
    ),
    "group of one tensor": (lambda: hvd.grouped_allreduce(torch.ones(2)), TypeError, "a list"),
    "dense": (lambda: hvd.sparse_allreduce_async(torch.ones(2), "x", 0), ValueError, "sparse COO"),
    "2D splits": (lambda: alltoall(torch.ones(1, 2).int()), ValueError, "1D splits tensor"),
    "int64 splits": (lambda: alltoall(torch.tensor([1, 1])), ValueError, "32-bit integer"),
    "few splits": (lambda: alltoall([1]), ValueError, "Number of entries in splits"),
    "large splits": (lambda: alltoall([4] * hvd.size()), ValueError, "Sum of splits entries is"),
    "negative splits": (lambda: alltoall([-1] * hvd.size()), ValueError, "negative"),
    "no splits": (lambda: alltoall(None), ValueError, "not an even multiple of the number of"),
    "scalar": (lambda: hvd.reducescatter(torch.ones(())), ValueError, "not support scalar inputs"),
    "scattered Max": (
        lambda: hvd.reducescatter(torch.ones(2), op=hvd.Max),
        hvd.HorovodInternalError,
        "only supports AVERAGE and SUM",
    ),
    "peer": (lambda: hvd.recv(torch.ones(1), 3), ValueError, "invalid peer rank"),
    "unknown op": (lambda: hvd.allreduce(torch.ones(1), op=17), ValueError, "17"),
    "name": (lambda: hvd.allreduce(torch.ones(1), name=5), TypeError, "must be str"),
    "process set": (lambda: hvd.barrier(hvd.ProcessSet([0])), ValueError, "not been registered"),
    "no rank": (lambda: hvd.init(comm=[0, "1"]), ValueError, "no rank"),
    "misspelt name": (lambda: hvd.all_reduce, AttributeError, "no attribute 'all_reduce'"),
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_a_bad_argument_is_refused_on_its_own_rank_and_starts_nothing(kind):
    call, error, cause = REFUSALS[kind]
    if hvd.rank() == 1:
        with pytest.raises(error, match=cause):
            call()
    assert_job_is_usable()
