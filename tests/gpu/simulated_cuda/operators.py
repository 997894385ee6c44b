"""Says which of PyTorch's operators get a simulated kernel, and registers those for CUDA tensors.

The dispatcher calls them for every caller, in any thread, whether it is in Python or in C++.
"""

import faulthandler
import functools
import warnings

import torch
from torch._C._dynamo import eval_frame

from simulated_cuda.kernels import Kernel, tensors_in

_aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# Every operator with CUDA code of its own is overridden, except these, which launch no kernel.
_LEFT_TO_PYTORCH = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to"),
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("record_stream", "_local_scalar_dense", "_fused_sdp_choice"),
}
# These have one implementation for all devices, which would launch kernels or call cuDNN.
_ALSO_OVERRIDDEN = "copy_", "convolution", "_convolution", "convolution_backward"
# Most other operators for sparse tensors work by calling those for dense ones.
_SPARSE = (
    *("_coalesce", "add.out", "mul.out", "addmm", "addmm.out", "addmm_", "index_select"),
    *("sparse_mask", "_sparse_sum_backward"),
)

_library = torch.library.Library("aten", "IMPL")


def install():
    if not (torch.version.cuda or "").startswith("13."):
        raise ImportError(f"The simulated GPU needs a build for CUDA 13, not {torch.__version__}")
    # The double aborts at a violation, and this shows where the program was.
    faulthandler.enable()
    # PyTorch then picks operators that the CPU has too.
    torch._C._set_cudnn_enabled(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    # torch.compile must not trace a kernel that runs between two of its graphs.
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(_run.__code__, eval_frame._FrameExecStrategy(skip, skip))

    dense = {*_ALSO_OVERRIDDEN}
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        namespace, name = qualified.split("::")
        if namespace == "aten" and name.split(".")[0] not in _LEFT_TO_PYTORCH:
            dense.add(name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns of overriding a kernel.
        for key, names in ("CUDA", dense), ("SparseCUDA", _SPARSE):
            for name in names:
                _library.m.impl(name, key, functools.partial(_run, name), False)


def _run(name, /, *args, **kwargs):
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        operator, kernel = _find(name)
        if _launches_nothing_itself(name, args):
            # For these operators, the CPU's key leads to the implementation for all devices.
            return operator.redispatch(_CPU_KEY, *args, **kwargs)
        return kernel(*args, **kwargs)


@functools.lru_cache(maxsize=None)
def _find(name):
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(_aten, packet), overload or "default")
    return operator, Kernel(operator, _ON_THE_CPU.get(name, operator))


def _launches_nothing_itself(name, args):
    if name == "copy_":
        return args[0].device != args[1].device or _is_memcpy(*args[:2])
    # Over several devices, a foreach operator is a loop of ordinary ones.
    return name.startswith("_foreach") and len({each.device for each in tensors_in(args)}) > 1


def _is_memcpy(target, source):
    def layout(tensor):
        return tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg()

    return layout(target) == layout(source) and target.is_contiguous() and source.is_contiguous()


def _dropout(values, probability, is_training, *, generator):
    kept = 1 if is_training is False else 1 - probability
    mask = torch.empty_like(values, dtype=torch.bool).bernoulli_(kept, generator=generator)
    return values * mask * (1 / kept if kept else 0), mask


def _softmax(operator, values, dim, half_to_float):
    return operator(values.float() if half_to_float else values, dim, False)


def _softmax_backward(operator, gradient, output, dim, input_dtype):
    return operator(gradient, output, dim, gradient.dtype).to(input_dtype)


# The CPU's own kernels for these take no generator, or do not mix float16 and float32.
_ON_THE_CPU = {
    "native_dropout": _dropout,
    "_softmax": functools.partial(_softmax, _aten._softmax),
    "_log_softmax": functools.partial(_softmax, _aten._log_softmax),
    "_softmax_backward_data": functools.partial(_softmax_backward, _aten._softmax_backward_data),
    "_log_softmax_backward_data": functools.partial(
        _softmax_backward, _aten._log_softmax_backward_data
    ),
}
