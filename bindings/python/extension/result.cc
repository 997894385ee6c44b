#include "result.h"

#include <new>
#include <utility>

#include "errors.h"
#include "gpu.h"

namespace hvd::python {
namespace {

// DLPack's name for an unconsumed capsule. The consumer renames it.
constexpr const char* kCapsuleName = "dltensor";
// What DLPack promises to its consumers.
constexpr std::size_t kAlignment = 256;
// No integer is as wide as this, the size of a complex128.
constexpr std::uint8_t kWidestBits = 128;

std::uint8_t bits_of(hvd_dtype dtype) {
  switch (dtype) {
    case HVD_INT16:
    case HVD_UINT16:
    case HVD_FLOAT16:
    case HVD_BFLOAT16:
      return 16;
    case HVD_INT32:
    case HVD_UINT32:
    case HVD_FLOAT32:
      return 32;
    case HVD_INT64:
    case HVD_UINT64:
    case HVD_FLOAT64:
    case HVD_COMPLEX64:
      return 64;
    case HVD_COMPLEX128:
      return kWidestBits;
    default:
      return 8;
  }
}

void free_unless_taken(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kCapsuleName) == 0) return;
  auto* tensor = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  tensor->deleter(tensor);
}

}  // namespace

Result::Result(hvd_dtype dtype) : element_bits_(bits_of(dtype)) {}

Result::Result(const hvd_tensor& input) : Result(input.dtype) {
  if (input.device_type == HVD_DEVICE_CUDA) gpu_input_ = input;
}

void* Result::allocate(std::span<const std::int64_t> shape, std::size_t bytes) noexcept {
  try {
    if (gpu_input_) return allocate_gpu_result(*gpu_input_, shape, gpu_tensor_);
    shape_.assign(shape.begin(), shape.end());
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
  bytes_ = bytes;
  // Allocate whole blocks, and at least one: PyTorch skips the deleter of a null pointer.
  data_.reset(std::aligned_alloc(kAlignment, (bytes / kAlignment + 1) * kAlignment));
  return data_.get();
}

Reference Result::to_python(std::unique_ptr<Result> result) {
  if (result->gpu_input_) {
    // The library continues without an allocation only if the result is empty.
    if (!result->gpu_tensor_) raise(PyExc_MemoryError, "the result could not be allocated");
    return std::move(result->gpu_tensor_);
  }
  const DLDataTypeCode code = result->element_bits_ == kWidestBits ? kDLComplex : kDLInt;
  result->exported_ = {
      .dl_tensor = {.data = result->data_.get(),
                    .device = {kDLCPU, 0},
                    .ndim = static_cast<int>(result->shape_.size()),
                    .dtype = {static_cast<std::uint8_t>(code), result->element_bits_, 1},
                    .shape = result->shape_.data()},
      .deleter = [](DLManagedTensor* self) { delete static_cast<Result*>(self->manager_ctx); }};
  DLManagedTensor& exported = result->exported_;
  Reference capsule = own(PyCapsule_New(&exported, kCapsuleName, free_unless_taken));
  exported.manager_ctx = result.release();
  return capsule;
}

Reference Result::allocate_shared(PyObject* arguments) {
  Py_ssize_t bytes = 0;
  if (PyArg_ParseTuple(arguments, "n:allocate_shared", &bytes) == 0) throw PythonError{};
  auto result = std::make_unique<Result>(HVD_INT8);
  result->shape_ = {bytes};
  void* memory = nullptr;
  if (hvd_allocate_shared(bytes, &memory) != HVD_OK) raise(PyExc_MemoryError, hvd_last_error());
  result->data_ = {memory, [](void* block) { hvd_free_shared(block); }};
  return to_python(std::move(result));
}

Reference Result::to_bytes(PyObject* capsule) {
  const auto* tensor = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, kCapsuleName));
  if (tensor == nullptr) throw PythonError{};
  const auto& result = *static_cast<const Result*>(tensor->manager_ctx);
  return own(PyBytes_FromStringAndSize(static_cast<const char*>(result.data_.get()),
                                       static_cast<Py_ssize_t>(result.bytes_)));
}

}  // namespace hvd::python
