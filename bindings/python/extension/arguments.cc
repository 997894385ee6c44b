#include "arguments.h"

#include "errors.h"

namespace hvd::python {
namespace {

constexpr Py_ssize_t kFieldsOnCpu = 5;

void check_same_device(const hvd_tensor& tensor, const hvd_tensor& first) {
  if (tensor.device_type == first.device_type && tensor.device_index == first.device_index) return;
  raise_internal_error(HVD_ERROR_MISMATCH,
                       "The tensors of a group must be on the same device; make a group for each");
}

}  // namespace

Py_ssize_t length_of(PyObject* tuple) {
  const Py_ssize_t length = PyTuple_Size(tuple);
  if (length < 0) throw PythonError{};
  return length;
}

PyObject* item_of(PyObject* tuple, Py_ssize_t index) {
  PyObject* item = PyTuple_GetItem(tuple, index);
  if (item == nullptr) throw PythonError{};
  return item;
}

std::int64_t to_integer(PyObject* number) {
  const std::int64_t value = PyLong_AsLongLong(number);
  if (value == -1 && PyErr_Occurred() != nullptr) throw PythonError{};
  return value;
}

void* to_address(PyObject* number) {
  void* address = PyLong_AsVoidPtr(number);
  if (address == nullptr && PyErr_Occurred() != nullptr) throw PythonError{};
  return address;
}

Tensors::Tensors(PyObject* buffers) {
  const Py_ssize_t count = length_of(buffers);
  tensors_.reserve(count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    tensors_.push_back(read_tensor(item_of(buffers, i)));
    check_same_device(tensors_.back(), tensors_.front());
  }
}

hvd_tensor Tensors::read_tensor(PyObject* buffer) {
  const auto shape = read_shape(item_of(buffer, 3));
  hvd_tensor tensor{.input = to_address(item_of(buffer, 1)),
                    .output = to_address(item_of(buffer, 2)),
                    .shape = shape.data(),
                    .ndim = static_cast<std::int32_t>(shape.size()),
                    .dtype = static_cast<hvd_dtype>(to_integer(item_of(buffer, 4))),
                    .device_type = HVD_DEVICE_CPU};
  if (length_of(buffer) > kFieldsOnCpu) {
    tensor.device_type = HVD_DEVICE_CUDA;
    tensor.device_index = static_cast<std::int32_t>(to_integer(item_of(buffer, 5)));
    tensor.stream = to_address(item_of(buffer, 6));
  }
  return tensor;
}

std::span<const std::int64_t> Tensors::read_shape(PyObject* sizes) {
  const Py_ssize_t ndim = length_of(sizes);
  std::int64_t* shape = std::pmr::polymorphic_allocator<std::int64_t>(&memory_).allocate(ndim);
  for (Py_ssize_t i = 0; i < ndim; ++i) shape[i] = to_integer(item_of(sizes, i));
  return {shape, static_cast<std::size_t>(ndim)};
}

}  // namespace hvd::python
