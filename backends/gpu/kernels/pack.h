// The kernel that gathers tensors into one flat buffer, or scatters it, and scales and casts them.
#pragma once

#include <cstdint>

#include "backends/gpu/kernels/elements.h"

namespace hvd::kernels {

// What a tensor's elements are. The 16-bit integers, which NCCL lacks, are int32 in the flat
// buffer.
enum class Format : std::uint8_t {
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kSixteenBytes,  // They are only copied.
};

struct alignas(16) SixteenBytes {
  std::uint64_t low;
  std::uint64_t high;
};

// Passed by value, so that a launch needs no upload. That allows 4 KiB.
struct PackArguments {
  static constexpr std::uint32_t kMaxTensors = 330;
  static constexpr std::uint32_t kMaxElements = std::uint32_t{1} << 31U;
  static constexpr std::uint32_t kElementsPerBlock = 8 * kBlockThreads;

  std::uint64_t flat = 0;
  double factor = 1;
  std::int32_t divisor = 1;
  std::uint32_t tensor_count = 0;
  Format format = Format::kUint8;
  bool is_unpack = false;
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code has no standard library.
  std::uint64_t tensors[kMaxTensors] = {};
  std::uint32_t ends[kMaxTensors] = {};  // Of each tensor in the flat buffer, in elements.
  // NOLINTEND(modernize-avoid-c-arrays)
};
static_assert(sizeof(PackArguments) <= 4096);

template <typename Element, typename Flat = Element, typename Scale>
HVD_KERNEL_INLINE void pack_as(const PackArguments& batch, Thread thread, Scale scale) {
  const std::uint32_t total = batch.ends[batch.tensor_count - 1];
  const std::uint32_t block_start = thread.block * PackArguments::kElementsPerBlock;
  const std::uint32_t block_end = block_start + PackArguments::kElementsPerBlock;
  std::uint32_t tensor = 0;
  for (std::uint32_t last = batch.tensor_count - 1; tensor < last;) {
    const std::uint32_t middle = (tensor + last) / 2;
    if (batch.ends[middle] <= block_start) {
      tensor = middle + 1;
    } else {
      last = middle;
    }
  }
  // Neighbouring threads take neighbouring elements, so that their accesses are merged.
  for (std::uint32_t index = block_start + thread.index; index < block_end && index < total;
       index += kBlockThreads) {
    while (batch.ends[tensor] <= index) ++tensor;
    const std::uint32_t start = tensor == 0 ? 0 : batch.ends[tensor - 1];
    Element& element = at<Element>(batch.tensors[tensor])[index - start];
    Flat& flat = at<Flat>(batch.flat)[index];
    if (batch.is_unpack) {
      element = scale(static_cast<Element>(flat));
    } else {
      flat = static_cast<Flat>(scale(element));
    }
  }
}

HVD_KERNEL_INLINE void pack(const PackArguments& batch, Thread thread) {
  const double factor = batch.factor;
  const std::int32_t divisor = batch.divisor;
  const auto whole = [=](auto value) { return scale_integer(value, factor, divisor); };
  const auto real = [=](auto value) { return scale_float(value, factor, divisor); };
  switch (batch.format) {
    case Format::kInt8:
      return pack_as<std::int8_t>(batch, thread, whole);
    case Format::kUint8:
      return pack_as<std::uint8_t>(batch, thread, whole);
    case Format::kInt16:
      return pack_as<std::int16_t, std::int32_t>(batch, thread, whole);
    case Format::kUint16:
      return pack_as<std::uint16_t, std::int32_t>(batch, thread, whole);
    case Format::kInt32:
      return pack_as<std::int32_t>(batch, thread, whole);
    case Format::kUint32:
      return pack_as<std::uint32_t>(batch, thread, whole);
    case Format::kInt64:
      return pack_as<std::int64_t>(batch, thread, whole);
    case Format::kUint64:
      return pack_as<std::uint64_t>(batch, thread, whole);
    case Format::kFloat16:
      return pack_as<Float16>(batch, thread, real);
    case Format::kBfloat16:
      return pack_as<Bfloat16>(batch, thread, real);
    case Format::kFloat32:
      return pack_as<float>(batch, thread, real);
    case Format::kFloat64:
      return pack_as<double>(batch, thread, real);
    case Format::kSixteenBytes:
      return pack_as<SixteenBytes>(batch, thread, [](SixteenBytes bytes) { return bytes; });
  }
}

}  // namespace hvd::kernels
