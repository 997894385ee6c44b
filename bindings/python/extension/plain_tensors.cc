#include "plain_tensors.h"

#include <hvd.h>

#include <array>
#include <cstdint>
#include <optional>

#include "arguments.h"
#include "errors.h"
#include "operations.h"

namespace hvd::python {
namespace {

constexpr const char* kScope = "allreduce";
// The flags of a call.
constexpr int kInPlace = 1;
constexpr int kAsynchronous = 2;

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
};

Definition& definition() {
  static Definition only{};
  return only;
}

Reference call(PyObject* function, PyObject* tensor) {
  return own(PyObject_CallFunctionObjArgs(function, tensor, nullptr));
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
        own(PyObject_GetAttr(tensor, torch.is_cpu_name)).get() != Py_True) {
      return false;
    }
    PyObject* dtype =
        PyDict_GetItem(torch.dtypes, own(PyObject_GetAttr(tensor, torch.dtype_name)).get());
    if (dtype == nullptr || call(torch.is_contiguous, tensor).get() != Py_True ||
        call(torch.is_neg, tensor).get() != Py_False) {
      return false;
    }
    const Reference sizes = own(PyObject_GetAttr(tensor, torch.shape_name));
    const Py_ssize_t ndim = length_of(sizes.get());
    if (ndim > std::ssize(shape)) return false;
    for (Py_ssize_t i = 0; i < ndim; ++i) shape[i] = to_integer(item_of(sizes.get(), i));
    described.ndim = static_cast<std::int32_t>(ndim);
    described.dtype = static_cast<hvd_dtype>(to_integer(dtype));
    described.input = described.output = to_address(call(torch.data_ptr, tensor).get());
    storage = call(torch.hold_storage, tensor);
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

}  // namespace

Reference define_plain_tensors(PyObject* arguments) {
  Definition torch{};
  if (PyArg_ParseTuple(arguments, "(OO)O!OO:define_plain_tensors", torch.types.data(),
                       &torch.types[1], &PyDict_Type, &torch.dtypes, &torch.hold_storage,
                       &torch.empty_like) == 0) {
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
  Py_IncRef(arguments);
  definition() = torch;
  return none();
}

Reference allreduce_plain(PyObject* arguments) {
  PyObject* tensor = nullptr;
  int flags = 0;
  hvd_options options = HVD_OPTIONS_INIT;
  options.scope = kScope;
  if (PyArg_ParseTuple(arguments, "Oiziidd:allreduce", &tensor, &flags, &options.name,
                       &options.process_set, &options.op, &options.prescale,
                       &options.postscale) == 0) {
    throw PythonError{};
  }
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
