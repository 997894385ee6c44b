"""Each stream, device and lifetime call is needed: without it, the simulated GPU objects."""

import contextlib
import gc
from unittest import mock

import pytest
import simulated_gpu
import torch
from gpu_double import double
from marks import since
from simulated_gpu import Stream, make_wait, new_stream, to_device, using

import horovod.torch as hvd
from horovod import _native
from horovod.torch import cuda_calls, streams

pytestmark = [since(2, 1), pytest.mark.usefixtures("on_one_gpu")]
GPU = 1


def compute_on_a_side_stream():
    with using(new_stream(GPU)):
        assert hvd.allgather(to_device(torch.ones(2), GPU)).tolist() == [1, 1]


def drop_an_input_of_another_stream():
    maker, user = new_stream(GPU), new_stream(GPU)
    with using(maker):
        tensor = to_device(torch.ones(2), GPU)
    make_wait(user, maker)
    with using(user):
        result = hvd.allreduce(tensor)
        del tensor
        assert result.tolist() == [1, 1]


def synchronize_on_another_stream():
    with using(new_stream(GPU)):
        handle = hvd.allreduce_async(to_device(torch.ones(2), GPU))
    reader = new_stream(GPU)
    with using(reader):
        result = hvd.synchronize(handle)
        kept = torch.empty_like(result)
        double.copy(kept.data_ptr(), result.data_ptr(), 8, reader.cuda_stream)
        del result
        assert kept.tolist() == [1, 1]


def record_unless(is_dropped):
    def record_use(tensor, stream):
        if not is_dropped(stream.cuda_stream == _native.gpu_stream(GPU)):
            simulated_gpu._record_use(tensor, stream)

    return record_use


def objections_to(program):
    double.set_option(b"record_only", 1)
    try:
        with contextlib.suppress(AssertionError, ValueError, hvd.HorovodInternalError):
            program()
        return [double.violation(index).decode() for index in range(double.violation_count())]
    finally:
        hvd.shutdown()
        gc.collect()
        double.reset()
        streams._library_stream.cache_clear()
        hvd.init()


MUTATIONS = {
    "device_of": (compute_on_a_side_stream, lambda tensor: 0, "device"),
    "new_tensor": (
        compute_on_a_side_stream,
        lambda device, *rest: simulated_gpu._new_tensor(0, *rest),
        "memory of device 0 is used on device 1",
    ),
    "current_stream": (compute_on_a_side_stream, Stream, "is not ordered after"),
    "foreign_stream": (drop_an_input_of_another_stream, lambda gpu, _: Stream(gpu), "the free"),
    "make_wait": (synchronize_on_another_stream, lambda *_: None, "a copy on"),
    "record_use by the library": (
        drop_an_input_of_another_stream,
        record_unless(lambda is_library: is_library),
        "the free",
    ),
    "record_use by the reader": (
        synchronize_on_another_stream,
        record_unless(lambda is_library: not is_library),
        "the free",
    ),
}


@pytest.mark.parametrize("call", MUTATIONS)
def test_a_program_is_right_with_the_call_and_wrong_without(call):
    program, mutant, words = MUTATIONS[call]
    program()

    def mutated():
        with mock.patch.object(cuda_calls, call.split()[0], mutant):
            streams._library_stream.cache_clear()
            program()

    objections = objections_to(mutated)
    assert any(words in each for each in objections), objections


def test_every_call_has_a_mutation():
    calls = {name for name in vars(cuda_calls) if name.islower() and name[0] != "_"}
    # The first two only keep torch.distributed from holding up the caller's stream, and the
    # simulated GPU has no futures.
    calls -= {"new_stream", "using", "future"}
    assert calls - {"annotations", "torch"} == {call.split()[0] for call in MUTATIONS}
