// The kernel that gathers tensors into one flat buffer, or scatters it, and scales and casts them.
#pragma once

#include <cstdint>

#include "backends/gpu/kernels/elements.h"
#include "backends/reduce/integer_average.h"

namespace hvd::kernels {

// The element type of a tensor. NCCL lacks 16-bit integers, so they are int32 in the flat buffer.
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

// How floats are stored in the flat buffer, so that NCCL's result is the one that the CPU gives.
enum class Encoding : std::uint8_t {
  kPlain,
  kFloat32,  // For the 16-bit floats.
  // As integers of at least 32 bits, since NCCL's minimum and maximum of floats drop a NaN.
  kKeyForMin,
  kKeyForMax,
  // For a sum in float16. A run of elements whose flag is set is divided by `headroom`, so that its
  // sum cannot overflow. Dividing all elements would lose the small ones.
  kScaledIfFlagged,
  // Writes no flat buffer, and sets the flag of each run that has an element too large to sum.
  kFlags,
};

// Neighbouring elements that one instruction loads or stores.
template <typename Element>
struct alignas(16) Vector {
  Element elements[16 / sizeof(Element)];  // NOLINT(modernize-avoid-c-arrays): see below.
};

// Passed by value, so that a launch needs no upload. Kernel arguments are limited to 4 KiB.
struct PackArguments {
  static constexpr std::uint32_t kMaxTensors = 330;
  static constexpr std::uint32_t kMaxElements = std::uint32_t{1} << 31U;
  static constexpr std::uint32_t kElementsPerBlock = 8 * kBlockThreads;
  static constexpr std::uint32_t kElementsPerFlag = 64;

  std::uint64_t flat = 0;
  std::uint64_t flags = 0;          // One byte each.
  std::uint64_t first_element = 0;  // This launch's offset in the elements that the flags cover.
  double factor = 1;
  float headroom = 1;  // A power of two.
  std::int32_t divisor = 1;
  std::uint32_t tensor_count = 0;
  Format format = Format::kUint8;
  Encoding encoding = Encoding::kPlain;
  Accumulator accumulator = Accumulator::kNone;
  bool is_unpack = false;
  bool is_vectorized = false;  // Only for plain floats. An element is then a whole Vector.
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code has no standard library.
  std::uint64_t tensors[kMaxTensors] = {};
  std::uint32_t ends[kMaxTensors] = {};  // Where each tensor ends in the flat buffer, in elements.
  // NOLINTEND(modernize-avoid-c-arrays)
};
static_assert(sizeof(PackArguments) <= 4096);

// Calls visit(element, its index in the flat buffer) for each element of this thread.
template <typename Element, typename Visit>
HVD_KERNEL_INLINE void for_each_element(const PackArguments& batch, Thread thread, Visit visit) {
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
  // Neighbouring threads take neighbouring elements, so that their accesses are coalesced.
  for (std::uint32_t index = block_start + thread.index; index < block_end && index < total;
       index += kBlockThreads) {
    while (batch.ends[tensor] <= index) ++tensor;
    const std::uint32_t start = tensor == 0 ? 0 : batch.ends[tensor - 1];
    visit(at<Element>(batch.tensors[tensor])[index - start], index);
  }
}

template <typename Element, typename Flat = Element, typename Scale>
HVD_KERNEL_INLINE void pack_as(const PackArguments& batch, Thread thread, Scale scale) {
  for_each_element<Element>(batch, thread, [&](Element& element, std::uint32_t index) {
    Flat& flat = at<Flat>(batch.flat)[index];
    if (batch.is_unpack) {
      element = scale(static_cast<Element>(flat));
    } else {
      flat = static_cast<Flat>(scale(element));
    }
  });
}

template <typename Element, typename Flat = Element>
HVD_KERNEL_INLINE void pack_integers(const PackArguments& batch, Thread thread) {
  if (batch.accumulator == Accumulator::kNone) {
    return pack_as<Element, Flat>(batch, thread, [factor = batch.factor](Element value) {
      return factor == 1 ? value : truncate<Element>(static_cast<double>(value) * factor);
    });
  }
  const IntegerAverage<Element> average{batch.factor, batch.divisor};
  for_each_element<Element>(batch, thread, [&](Element& element, std::uint32_t index) {
    with_accumulator<Element>(batch.accumulator, [&]<typename Sum>(Sum /*type*/) {
      Sum& flat = at<Sum>(batch.flat)[index];
      if (batch.is_unpack) {
        element = average.narrow(flat);
      } else {
        average.widen(element, flat);
      }
    });
  });
}

// `Key` is the integer that is as wide as the element is in float32 or float64.
template <typename Element, typename Key, typename Scale>
HVD_KERNEL_INLINE void pack_floats(const PackArguments& batch, Thread thread, Scale scale) {
  if (batch.is_vectorized) {
    return pack_as<Vector<Element>>(batch, thread, [=](Vector<Element> vector) {
#pragma GCC unroll 8
      for (Element& element : vector.elements) element = scale(element);
      return vector;
    });
  }
  if (batch.encoding == Encoding::kPlain) return pack_as<Element>(batch, thread, scale);
  using Wide = decltype(widen(Element{}));
  const bool is_key = batch.encoding != Encoding::kFloat32;
  for_each_element<Element>(batch, thread, [&](Element& element, std::uint32_t index) {
    // A tensor may be its own flat buffer, so accessing that as another type would break aliasing
    // rules.
    Wide& flat = at<Wide>(batch.flat)[index];
    if (batch.is_unpack) {
      narrow(scale(is_key ? from_key<Wide>(__builtin_bit_cast(Key, flat)) : flat), element);
    } else {
      const Wide value = scale(widen(element));
      const Key key = to_key<Key>(value, batch.encoding == Encoding::kKeyForMax);
      flat = is_key ? __builtin_bit_cast(Wide, key) : value;
    }
  });
}

HVD_KERNEL_INLINE void pack_flagged(const PackArguments& batch, Thread thread) {
  constexpr float kLargest = 65504;
  for_each_element<Float16>(batch, thread, [&](Float16& element, std::uint32_t index) {
    std::uint8_t& flag = at<std::uint8_t>(
        batch.flags)[(batch.first_element + index) / PackArguments::kElementsPerFlag];
    if (batch.encoding == Encoding::kFlags) {
      if (__builtin_fabsf(widen(element)) * batch.headroom > kLargest) flag = 1;
      return;
    }
    const float headroom = flag == 0 ? 1 : batch.headroom;
    Float16& flat = at<Float16>(batch.flat)[index];
    if (!batch.is_unpack) return narrow(widen(element) / headroom, flat);
    float value = widen(flat) * headroom / static_cast<float>(batch.divisor);
    // The mean of finite numbers is finite, even if rounding made their sum too large.
    if (batch.divisor > 1 && __builtin_fabsf(value) > kLargest && !__builtin_isinf(value)) {
      value = value > 0 ? kLargest : -kLargest;
    }
    narrow(value * static_cast<float>(batch.factor), element);
  });
}

HVD_KERNEL_INLINE void pack(const PackArguments& batch, Thread thread) {
  const double factor = batch.factor;
  const std::int32_t divisor = batch.divisor;
  const auto real = [=](auto value) { return scale_float(value, factor, divisor); };
  switch (batch.format) {
    case Format::kInt8:
      return pack_integers<std::int8_t>(batch, thread);
    case Format::kUint8:
      return pack_integers<std::uint8_t>(batch, thread);
    case Format::kInt16:
      return pack_integers<std::int16_t, std::int32_t>(batch, thread);
    case Format::kUint16:
      return pack_integers<std::uint16_t, std::int32_t>(batch, thread);
    case Format::kInt32:
      return pack_integers<std::int32_t>(batch, thread);
    case Format::kUint32:
      return pack_integers<std::uint32_t>(batch, thread);
    case Format::kInt64:
      return pack_integers<std::int64_t>(batch, thread);
    case Format::kUint64:
      return pack_integers<std::uint64_t>(batch, thread);
    case Format::kFloat16:
      if (batch.flags != 0) return pack_flagged(batch, thread);
      return pack_floats<Float16, std::int32_t>(batch, thread, real);
    case Format::kBfloat16:
      return pack_floats<Bfloat16, std::int32_t>(batch, thread, real);
    case Format::kFloat32:
      return pack_floats<float, std::int32_t>(batch, thread, real);
    case Format::kFloat64:
      return pack_floats<double, std::int64_t>(batch, thread, real);
    case Format::kSixteenBytes:
      return pack_as<Vector<std::uint64_t>>(batch, thread, [](auto bytes) { return bytes; });
  }
}

}  // namespace hvd::kernels
