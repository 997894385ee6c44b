#include "plain_tensors.h"

#include <dlpack/dlpack.h>
#include <hvd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "arguments.h"
#include "errors.h"
#include "operations.h"

namespace hvd::python {
namespace {

constexpr const char* kScope = "allreduce";
// The flags of a call.
constexpr int kInPlace = 1;
constexpr int kAsynchronous = 2;

// Version 1 of DLPack's exchange interface for C, which the dlpack.h of older systems lacks.
struct ExchangeApi {
  std::uint32_t major_version;
  std::uint32_t minor_version;
  const ExchangeApi* older;
  std::array<void*, 3> unused_functions;
  int (*describe)(void* tensor, DLTensor* description);  // It may be null.
};

// The objects are never dropped, since static destructors run when the interpreter is gone.
struct Definition {
  std::array<PyObject*, 2> types;
  PyObject* dtypes;
  PyObject* hold_storage;
  PyObject* empty_like;
  PyObject* is_contiguous;
  PyObject* is_neg;
  PyObject* data_ptr;
  PyObject* is_cpu_name;
  PyObject* dtype_name;
  PyObject* shape_name;
  decltype(ExchangeApi::describe) describe;
};

Definition& definition() {
  static Definition only{};
  return only;
}

Reference call(PyObject* function, PyObject* tensor) {
  return own(PyObject_CallFunctionObjArgs(function, tensor, nullptr));
}

std::optional<hvd_dtype> float_type_of(DLDataType type) {
  if (type.code == kDLBfloat && type.bits == 16) return HVD_BFLOAT16;
  if (type.code != kDLFloat || type.bits < 16) return std::nullopt;
  return type.bits == 16 ? HVD_FLOAT16 : (type.bits == 32 ? HVD_FLOAT32 : HVD_FLOAT64);
}

bool is_row_major(const DLTensor& tensor) {
  std::int64_t stride = 1;
  for (int axis = tensor.ndim - 1; axis >= 0 && tensor.strides != nullptr; --axis) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

struct PlainTensor {
  Reference storage;
  std::array<std::int64_t, HVD_MAX_DIMENSIONS> shape;
  hvd_tensor described{.shape = shape.data(), .device_type = HVD_DEVICE_CPU};

  // A tensor with another layout raises an exception at one of these calls.
  bool read(PyObject* tensor) {
    const Definition& torch = definition();
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
    if ((type != torch.types[0] && type != torch.types[1]) ||
        !(read_by_dlpack(tensor) || read_attributes(tensor)) ||
        call(torch.is_neg, tensor).get() != Py_False) {
      return false;
    }
    storage = call(torch.hold_storage, tensor);
    return true;
  }

  // One call in place of five, since PyTorch 2.10. It takes only floats, since DLPack does not tell
  // all of PyTorch's integer types apart.
  bool read_by_dlpack(PyObject* tensor) {
    DLTensor found{};
    if (definition().describe == nullptr) return false;
    if (definition().describe(tensor, &found) != 0) throw PythonError{};
    const std::optional<hvd_dtype> dtype = float_type_of(found.dtype);
    if (!dtype || found.device.device_type != kDLCPU || found.ndim > std::ssize(shape) ||
        !is_row_major(found)) {
      return false;
    }
    std::copy_n(found.shape, found.ndim, shape.begin());
    described.ndim = found.ndim;
    described.dtype = *dtype;
    described.input = described.output = static_cast<std::byte*>(found.data) + found.byte_offset;
    return true;
  }

  bool read_attributes(PyObject* tensor) {
    const Definition& torch = definition();
    if (own(PyObject_GetAttr(tensor, torch.is_cpu_name)).get() != Py_True) return false;
    PyObject* dtype =
        PyDict_GetItem(torch.dtypes, own(PyObject_GetAttr(tensor, torch.dtype_name)).get());
    if (dtype == nullptr || call(torch.is_contiguous, tensor).get() != Py_True) return false;
    const Reference sizes = own(PyObject_GetAttr(tensor, torch.shape_name));
    const Py_ssize_t ndim = length_of(sizes.get());
    if (ndim > std::ssize(shape)) return false;
    for (Py_ssize_t i = 0; i < ndim; ++i) shape[i] = to_integer(item_of(sizes.get(), i));
    described.ndim = static_cast<std::int32_t>(ndim);
    described.dtype = static_cast<hvd_dtype>(to_integer(dtype));
    described.input = described.output = to_address(call(torch.data_ptr, tensor).get());
    return true;
  }
};

// Errors are ignored here, since the general path reports whatever is wrong with a tensor.
bool read_if_plain(PyObject* tensor, PlainTensor& plain) {
  try {
    return plain.read(tensor);
  } catch (const PythonError&) {
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw;
    PyErr_Clear();
    return false;
  }
}

std::optional<hvd_request> start_if_plain(PyObject* tensor, int flags, const hvd_options& options) {
  PlainTensor plain;
  if (!read_if_plain(tensor, plain)) return std::nullopt;
  Reference output = share(tensor);
  if ((flags & kInPlace) == 0) {
    output = call(definition().empty_like, tensor);
    plain.described.output = to_address(call(definition().data_ptr, output.get()).get());
  }
  return Operations::instance().start([&](Operation& operation) {
    operation.buffers = std::move(plain.storage);
    operation.output = std::move(output);
    operation.has_handle = (flags & kAsynchronous) != 0;
    hvd_request started = 0;
    check(hvd_allreduce(&plain.described, 1, &options, &started));
    return started;
  });
}

auto find_describe(PyObject* capsule) -> decltype(ExchangeApi::describe) {
  constexpr const char* kName = "dlpack_exchange_api";
  if (PyCapsule_IsValid(capsule, kName) == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule, kName));
  while (api != nullptr && api->major_version != 1) api = api->older;
  return api == nullptr ? nullptr : api->describe;
}

std::int32_t to_int32(PyObject* number) {
  const std::int64_t value = to_integer(number);
  if (!std::in_range<std::int32_t>(value)) raise(PyExc_OverflowError, "an argument is too large");
  return static_cast<std::int32_t>(value);
}

double to_double(PyObject* number) {
  const double value = PyFloat_AsDouble(number);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError{};
  return value;
}

}  // namespace

Reference define_plain_tensors(PyObject* arguments) {
  Definition torch{};
  PyObject* exchange_api = nullptr;
  if (PyArg_ParseTuple(arguments, "(OO)O!OOO:define_plain_tensors", torch.types.data(),
                       &torch.types[1], &PyDict_Type, &torch.dtypes, &torch.hold_storage,
                       &torch.empty_like, &exchange_api) == 0) {
    throw PythonError{};
  }
  const auto method = [&](const char* name) {
    return own(PyObject_GetAttrString(torch.types[0], name)).release();
  };
  const auto intern = [](const char* name) {
    return own(PyUnicode_InternFromString(name)).release();
  };
  torch.is_contiguous = method("is_contiguous");
  torch.is_neg = method("is_neg");
  torch.data_ptr = method("data_ptr");
  torch.is_cpu_name = intern("is_cpu");
  torch.dtype_name = intern("dtype");
  torch.shape_name = intern("shape");
  torch.describe = find_describe(exchange_api);
  Py_IncRef(arguments);
  definition() = torch;
  return none();
}

Reference allreduce_plain_group(PyObject* arguments) {
  PyObject* group = nullptr;
  hvd_options options = HVD_OPTIONS_INIT;
  if (PyArg_ParseTuple(arguments, "O!ssiidd:allreduce", &PyTuple_Type, &group, &options.scope,
                       &options.name, &options.process_set, &options.op, &options.prescale,
                       &options.postscale) == 0) {
    throw PythonError{};
  }
  const Py_ssize_t count = length_of(group);
  Reference storages = own(PyTuple_New(count));
  std::vector<hvd_tensor> tensors(count);
  std::vector<std::int64_t> lengths(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    PlainTensor plain;
    if (!read_if_plain(item_of(group, i), plain)) return none();
    PyTuple_SetItem(storages.get(), i, plain.storage.release());
    const std::span shape(plain.shape.data(), plain.described.ndim);
    lengths[i] = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
    tensors[i] = plain.described;
    tensors[i].shape = &lengths[i];
    tensors[i].ndim = 1;
  }
  return own(PyLong_FromUnsignedLongLong(Operations::instance().start([&](Operation& operation) {
    operation.buffers = std::move(storages);
    operation.has_handle = true;
    hvd_request started = 0;
    check(hvd_allreduce(tensors.data(), tensors.size(), &options, &started));
    return started;
  })));
}

Reference allreduce_plain(std::span<PyObject* const> arguments) {
  if (arguments.size() != 7) raise(PyExc_TypeError, "allreduce_plain takes 7 arguments");
  PyObject* tensor = arguments[0];
  const int flags = to_int32(arguments[1]);
  hvd_options options = HVD_OPTIONS_INIT;
  options.scope = kScope;
  if (PyArg_Parse(arguments[2], "z:allreduce's name", &options.name) == 0) throw PythonError{};
  options.process_set = to_int32(arguments[3]);
  options.op = to_int32(arguments[4]);
  options.prescale = to_double(arguments[5]);
  options.postscale = to_double(arguments[6]);
  const bool is_asynchronous = (flags & kAsynchronous) != 0;
  if (!is_asynchronous) options.flags |= HVD_WAIT_FOLLOWS;
  // Adasum takes the general path, which has its own checks.
  const auto request =
      options.op == HVD_ADASUM ? std::nullopt : start_if_plain(tensor, flags, options);
  if (!request) return none();
  return is_asynchronous ? own(PyLong_FromUnsignedLongLong(*request))
                         : Operations::instance().collect(*request);
}

}  // namespace hvd::python
