// Reads the Python descriptions of an operation's tensors into the structs of hvd.h.
#pragma once

#include "python.h"

#include <hvd.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <span>
#include <vector>

namespace hvd::python {

// The integers of a bytes object that the array module has packed.
template <typename Integer>
std::vector<Integer> unpack(PyObject* bytes) {
  char* data = nullptr;
  Py_ssize_t size = 0;
  if (PyBytes_AsStringAndSize(bytes, &data, &size) != 0) throw PythonError{};
  std::vector<Integer> values(size / sizeof(Integer));
  std::copy_n(data, values.size() * sizeof(Integer), reinterpret_cast<char*>(values.data()));
  return values;
}

Py_ssize_t length_of(PyObject* tuple);
PyObject* item_of(PyObject* tuple, Py_ssize_t index);
std::int64_t to_integer(PyObject* number);
void* to_address(PyObject* number);

class Tensors {
 public:
  // `buffers` is a tuple of (owner, input address, output address, shape, dtype) tuples. On a
  // GPU, each goes on with (device index, stream).
  explicit Tensors(PyObject* buffers);

  std::span<const hvd_tensor> all() const { return tensors_; }

 private:
  hvd_tensor read_tensor(PyObject* buffer);
  std::span<const std::int64_t> read_shape(PyObject* sizes);

  // Keeps the usual case, one tensor, off the heap.
  std::array<std::byte, 256> storage_;
  std::pmr::monotonic_buffer_resource memory_{storage_.data(), storage_.size()};
  std::pmr::vector<hvd_tensor> tensors_{&memory_};
};

}  // namespace hvd::python
