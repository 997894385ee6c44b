// Holds a result whose shape only the library knows, and hands it to a framework.
#pragma once

#include <dlpack/dlpack.h>
#include <hvd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "python.h"

namespace hvd::python {

// A library thread can allocate a result, without the GIL. One on the CPU can be freed anywhere
// too.
class Result {
 public:
  explicit Result(hvd_dtype dtype);
  // A result with the type and the device of `input`.
  explicit Result(const hvd_tensor& input);
  Result(const Result&) = delete;
  Result& operator=(const Result&) = delete;

  // Returns nullptr if memory has run out.
  void* allocate(std::span<const std::int64_t> shape, std::size_t bytes) noexcept;

  // For a CPU result, returns a DLPack capsule of signed integers as wide as the elements, since
  // old frameworks lack bool and uint16; the caller views them as the real type. For a GPU result,
  // returns the framework's own tensor.
  static Reference to_python(std::unique_ptr<Result> result);

  // Copies the contents of a CPU's capsule into a bytes object.
  static Reference to_bytes(PyObject* capsule);
  // Returns a capsule of that many bytes from hvd_allocate_shared.
  static Reference allocate_shared(PyObject* arguments);

 private:
  std::uint8_t element_bits_;
  std::vector<std::int64_t> shape_;
  std::unique_ptr<void, void (*)(void*)> data_{nullptr, std::free};
  std::optional<hvd_tensor> gpu_input_;  // Only its type, device and stream are used.
  Reference gpu_tensor_;
  std::size_t bytes_ = 0;
  DLManagedTensor exported_{};
};

}  // namespace hvd::python
