// The memory of a result whose shape only the library knows, and its way to a framework.
#pragma once

#include "python.h"

#include <dlpack/dlpack.h>
#include <hvd.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace hvd::python {

// Only the functions that deal in capsules need the GIL, so a library thread can allocate a
// result, and a framework can free it anywhere.
class Result {
 public:
  explicit Result(hvd_dtype dtype);
  // Of the type of `input`, and on its device.
  explicit Result(const hvd_tensor& input);
  Result(const Result&) = delete;
  Result& operator=(const Result&) = delete;
  ~Result();

  // Returns nullptr if memory has run out.
  void* allocate(std::span<const std::int64_t> shape, std::size_t bytes) noexcept;

  // On the CPU, makes a DLPack capsule of signed integers as wide as the elements. Old frameworks
  // know those, where they lack bool or uint16; the caller views them as the real type. On a GPU,
  // makes (capsule, device index, shape).
  static Reference to_python(std::unique_ptr<Result> result);

  // Copies the contents of a CPU's capsule into a bytes object.
  static Reference to_bytes(PyObject* capsule);

  // Copies the contents of a GPU's capsule to `to` and frees them, in the order of `stream`.
  static void move_on_gpu(PyObject* capsule, void* to, void* stream);

 private:
  static Reference describe_on_gpu(std::unique_ptr<Result> result);

  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };

  std::uint8_t element_bits_;
  std::vector<std::int64_t> shape_;
  std::unique_ptr<void, Free> data_;
  std::optional<std::int32_t> gpu_;
  void* gpu_data_ = nullptr;
  std::size_t bytes_ = 0;
  DLManagedTensor exported_{};
};

}  // namespace hvd::python
