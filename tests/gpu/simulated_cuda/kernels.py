"""Computes an operator for CUDA tensors with PyTorch's CPU kernel, in the current stream's order.

The calling thread blocks until the current stream has run all that it holds, and then works on the
simulated device's memory through CPU tensors. The double does not count that as a wait of the
host. It judges each read and write as that of a kernel that was only queued, so no fault is hidden.
"""

import ctypes
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_void_p

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_access = ctypes.CDLL(None).simgpu_kernel_access
_access.restype = c_void_p
_access.argtypes = c_int, c_void_p, c_void_p, c_size_t, c_bool, c_char_p

# Their schemas do not say that they update the running statistics.
_BATCH_NORMS = "aten::native_batch_norm", "aten::batch_norm_update_stats"
# These take indices, lengths or factors on the CPU.
_TAKE_CPU_TENSORS = "aten::index", "aten::_index_put", "aten::_ctc_loss", "aten::_foreach"


class Kernel:
    """`compute` takes the operator's arguments, with CPU tensors in place of those on the GPU."""

    def __init__(self, operator, compute):
        schema = operator._schema
        self._compute = compute
        self._name = schema.name
        self._parameters = [each.name for each in schema.arguments]
        self._tensors = {each.name for each in schema.arguments if str(each.type) == "Tensor"}
        self._written = {each.name for each in schema.arguments if each.is_write}
        if self._name in _BATCH_NORMS:
            self._written |= {"running_mean", "running_var"}
        self._is_random = torch.Tag.nondeterministic_seeded in operator.tags
        # The real kernel makes the host wait, to learn a value or the shape of its result.
        self._host_waits = torch.Tag.data_dependent_output in operator.tags or (
            torch.Tag.dynamic_output_shape in operator.tags and self._name != "aten::index"
        )

    def __call__(self, *args, **kwargs):
        given = {**dict(zip(self._parameters, args)), **kwargs}
        launch = _Launch(self._name, self._device_of(given))
        on_host = {
            name: launch.to_host(value, name in self._written) for name, value in given.items()
        }
        for name in self._tensors:
            # PyTorch hands over a number that it has wrapped in a tensor as the number.
            if isinstance(given[name], (int, float, complex)):
                on_host[name] = _wrap(given[name], next(tensors_in(given.values())))
        positional = [on_host.pop(name) for name in self._parameters[: len(args)]]
        if self._is_random:
            generator = _next_generator(given.get("generator"), launch.device)
            if "generator" in self._parameters[: len(args)]:
                positional[self._parameters.index("generator")] = generator
            else:
                on_host["generator"] = generator
        results = self._compute(*positional, **on_host)
        launch.write_back()
        results = launch.to_device(results)
        if self._host_waits:
            torch.cuda.current_stream(launch.device).synchronize()
        return results

    def _device_of(self, given):
        tensors = list(tensors_in(given.values()))
        devices = {each.device for each in tensors if each.is_cuda}
        has_host = any(each.is_cpu and each.dim() > 0 and each.numel() > 0 for each in tensors)
        if len(devices) > 1 or (has_host and not self._name.startswith(_TAKE_CPU_TENSORS)):
            found = sorted({str(each.device) for each in tensors})
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self._name} found {found}"
            )
        device = devices.pop() if devices else given["device"]
        return torch.device("cuda", torch.cuda._get_device_index(device, optional=True))


class _Launch:
    """One call of a kernel, and the CPU tensors through which it sees the device's memory."""

    def __init__(self, name, device):
        self.device = device
        self._name = name.encode()
        self._stream = torch._C._cuda_getCurrentRawStream(device.index)
        self._outputs = {}  # By the id of its alias: each output, the alias and its first shape.

    def to_host(self, value, is_written):
        if isinstance(value, (list, tuple)):
            return [self.to_host(each, is_written) for each in value]
        if isinstance(value, torch.device):
            return _CPU
        if not isinstance(value, Tensor) or not value.is_cuda:
            return value
        if value.is_sparse:
            # The kernel may replace the parts of a sparse output, so it gets a copy.
            alias = _convert_parts(value, lambda part: self._alias(part, False).clone())
        else:
            alias = self._alias(value, is_written)
        if is_written:
            self._outputs[id(alias)] = value, alias, alias.shape
        return alias

    def write_back(self):
        """Updates the outputs that the kernel could not write where they are."""
        for tensor, alias, shape in self._outputs.values():
            if tensor.is_sparse:
                tensor.copy_(self._upload(alias))
            elif alias.shape != shape:
                tensor.resize_(alias.shape)
                self._alias(tensor, True).copy_(alias.clone())

    def to_device(self, result):
        if isinstance(result, (list, tuple)):
            return type(result)(map(self.to_device, result))
        if not isinstance(result, Tensor):
            return result
        return self._outputs[id(result)][0] if id(result) in self._outputs else self._upload(result)

    def _upload(self, values):
        if values.is_sparse:
            return _convert_parts(values, self._upload)
        tensor = torch.empty_like(values, device=self.device)
        self._alias(tensor, True).copy_(values)
        return tensor

    def _alias(self, tensor, is_written):
        if tensor.numel() == 0:  # It has a storage of its own, so that an output can grow.
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=_CPU)
        shape, strides = tensor.shape, tensor.stride()
        last = sum((length - 1) * stride for length, stride in zip(shape, strides))
        size = (last + 1) * tensor.element_size()
        address = _access(
            self.device.index, self._stream, tensor.data_ptr(), size, is_written, self._name
        )
        if address is None:
            raise RuntimeError(f"The simulated GPU refused {self._name.decode()} its memory")
        storage = torch._C._construct_storage_from_data_pointer(address, _CPU, size)
        alias = torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(storage, 0, shape, strides)
        torch._C._set_conj(alias, tensor.is_conj())
        torch._C._set_neg(alias, tensor.is_neg())
        return alias


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def _wrap(number, other):
    """Returns a tensor that is promoted with `other` as the number would be."""
    dtype = torch.result_type(other, number)
    if dtype.is_floating_point and dtype == other.dtype and other.dim() > 0:
        dtype = torch.float64  # This keeps its precision, and does not widen the result.
    return torch.tensor(number, dtype=dtype, device=_CPU)


def _convert_parts(sparse, convert):
    indices, values = convert(sparse._indices()), convert(sparse._values())
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        *(sparse.sparse_dim(), sparse.dense_dim(), sparse.shape, indices, values),
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=sparse.is_coalesced(),
    )


def _next_generator(generator, device):
    """Returns a CPU generator that depends only on the state of the GPU's, which it advances."""
    generator = generator or torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return torch.Generator(_CPU).manual_seed(hash((generator.initial_seed(), offset)))
