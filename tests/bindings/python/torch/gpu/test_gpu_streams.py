"""Each wait between streams and each record_stream is needed: without it, the double objects.

The programs hold a stream, so that no operation can have ended before its memory is used again.
A simulated kernel would block on a held stream, so they only copy there.
"""

import contextlib
import gc
from unittest import mock

import pytest
import torch
from gpu_double import double, holding, recording_violations
from marks import needs_simulated_cuda

import horovod.torch as hvd

pytestmark = [needs_simulated_cuda, pytest.mark.usefixtures("on_one_gpu")]
GPU = 1


def overwrite_free_memory(zeros):
    """Writes to the blocks that PyTorch's allocator has ready for the current stream."""
    return [zeros.clone() for _ in range(8)]


def compute_on_a_side_stream(ones, zeros):
    stream = torch.cuda.Stream(GPU)
    with torch.cuda.stream(stream), holding(stream):
        return hvd.allgather(ones.clone()).clone()


def drop_an_input_of_another_stream(ones, zeros):
    maker, user = torch.cuda.Stream(GPU), torch.cuda.Stream(GPU)
    with torch.cuda.stream(maker):
        tensor = ones.clone()
    user.wait_stream(maker)
    with holding(user):
        with torch.cuda.stream(user):
            result = hvd.allreduce(tensor)
        del tensor
        with torch.cuda.stream(maker):
            overwrite_free_memory(zeros)
    return result


def synchronize_on_another_stream(ones, zeros):
    starter, reader = torch.cuda.Stream(GPU), torch.cuda.Stream(GPU)
    with holding(starter), holding(reader):
        with torch.cuda.stream(starter):
            handle = hvd.allreduce_async(ones)
        with torch.cuda.stream(reader):
            kept = hvd.synchronize(handle).clone()
        double.release(GPU, starter.cuda_stream)
        starter.synchronize()
        with torch.cuda.stream(starter):
            overwrite_free_memory(zeros)
    return kept


def read_on_another_stream(ones, zeros):
    starter, reader = torch.cuda.Stream(GPU), torch.cuda.Stream(GPU)
    with holding(starter):
        with torch.cuda.stream(starter):
            handle = hvd.allreduce_async(ones)
        with torch.cuda.stream(reader):
            return hvd.synchronize(handle).clone()


def run(program):
    ones, zeros = torch.ones(2, device=GPU), torch.zeros(2, device=GPU)
    hvd.allgather(ones)  # The communicator is made.
    gc.collect()
    torch.cuda.synchronize(GPU)
    torch.cuda.empty_cache()
    result = program(ones, zeros)
    torch.cuda.synchronize(GPU)
    return result.tolist()


@contextlib.contextmanager
def with_option(name):
    double.set_option(name.encode(), 1)
    yield
    double.set_option(name.encode(), 0)


def without_record_stream():
    return mock.patch.object(torch.Tensor, "record_stream", return_value=None)


MUTATIONS = {
    "the library waits for the input": (
        compute_on_a_side_stream,
        lambda: with_option("ignore_library_waits"),
    ),
    "the caller waits for the result": (
        compute_on_a_side_stream,
        lambda: with_option("ignore_user_waits"),
    ),
    "another stream waits for the result": (
        read_on_another_stream,
        lambda: mock.patch.object(torch.cuda.Stream, "wait_event"),
    ),
    "the input is recorded": (drop_an_input_of_another_stream, without_record_stream),
    "the result is recorded for its reader": (synchronize_on_another_stream, without_record_stream),
}


@pytest.mark.parametrize("call", MUTATIONS)
def test_a_program_is_right_with_the_call_and_wrong_without(call):
    program, mutation = MUTATIONS[call]
    assert run(program) == [1, 1]
    with recording_violations() as violations, mutation():
        run(program)
    assert any("is not ordered after" in each for each in violations), violations
