// How the kernels read, scale and write one element. Plain C++, for the device and for the host.
#pragma once

#include <cstdint>

#define HVD_KERNEL_INLINE __attribute__((always_inline)) inline

namespace hvd::kernels {

// One thread of a launch. No kernel shares memory between threads, so they may run in any order.
struct Thread {
  std::uint32_t block = 0;
  std::uint32_t index = 0;  // Within the block.
};
inline constexpr std::uint32_t kBlockThreads = 256;

template <typename T>
HVD_KERNEL_INLINE T* at(std::uint64_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// 16-bit floats are stored as bits, since old GPUs and old compilers have no such types.
struct Float16 {
  std::uint16_t bits;
};
struct Bfloat16 {
  std::uint16_t bits;
};

HVD_KERNEL_INLINE float as_float(std::uint32_t bits) { return __builtin_bit_cast(float, bits); }
HVD_KERNEL_INLINE std::uint32_t bits_of(float value) {
  return __builtin_bit_cast(std::uint32_t, value);
}

HVD_KERNEL_INLINE float widen(float value) { return value; }
HVD_KERNEL_INLINE double widen(double value) { return value; }
HVD_KERNEL_INLINE float widen(Bfloat16 value) { return as_float(std::uint32_t{value.bits} << 16U); }
HVD_KERNEL_INLINE float widen(Float16 value) {
  const std::uint32_t sign = (value.bits & 0x8000U) << 16U;
  const std::uint32_t rest = (value.bits & 0x7fffU) << 13U;
  if (rest >= 0x0f800000U) return as_float(sign | 0x7f800000U | rest);
  return as_float(sign | bits_of(as_float(rest) * 0x1p112F));  // This corrects the exponent's bias.
}

// These round to nearest, and ties to even.
HVD_KERNEL_INLINE void narrow(float value, float& to) { to = value; }
HVD_KERNEL_INLINE void narrow(double value, double& to) { to = value; }
HVD_KERNEL_INLINE void narrow(float value, Bfloat16& to) {
  const std::uint32_t bits = bits_of(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  const std::uint32_t rounded = is_nan ? bits | 0x400000U : bits + 0x7fffU + ((bits >> 16U) & 1U);
  to.bits = static_cast<std::uint16_t>(rounded >> 16U);
}
HVD_KERNEL_INLINE void narrow(float value, Float16& to) {
  const std::uint32_t size = bits_of(value) & 0x7fffffffU;
  std::uint32_t rest = 0;
  if (size >= bits_of(65536.0F)) {
    rest = size > 0x7f800000U ? 0x7e00U : 0x7c00U;
  } else if (size < bits_of(0x1p-14F)) {
    // At 0.5, the last bit of a float32 has the value of a float16 subnormal's, so adding 0.5
    // rounds.
    rest = bits_of(as_float(size) + 0.5F) - bits_of(0.5F);
  } else {
    rest = (size - (112U << 23U) + 0xfffU + ((size >> 13U) & 1U)) >> 13U;
  }
  to.bits = static_cast<std::uint16_t>(((bits_of(value) >> 16U) & 0x8000U) | rest);
}

template <typename T>
HVD_KERNEL_INLINE T scale_float(T stored, double factor, std::int32_t divisor) {
  auto value = widen(stored);
  using Wide = decltype(value);
  const Wide product = value * static_cast<Wide>(factor);
  // Dividing last gives the least rounding error, but the product may overflow where the result
  // does not.
  if (divisor == 1) {
    value = product;
  } else if (__builtin_isinf(product)) {
    value = value / static_cast<Wide>(divisor) * static_cast<Wide>(factor);
  } else {
    value = product / static_cast<Wide>(divisor);
  }
  narrow(value, stored);
  return stored;
}

// Maps floats to integers with the same order. NaN becomes the largest if `nan_wins_max`, else the
// smallest.
template <typename Key, typename Float>
HVD_KERNEL_INLINE Key to_key(Float value, bool nan_wins_max) {
  constexpr Key kMax = static_cast<Key>(~std::uint64_t{0} >> (65 - 8 * sizeof(Key)));
  if (__builtin_isnan(value)) return nan_wins_max ? kMax : ~kMax;
  const Key bits = __builtin_bit_cast(Key, value);
  return bits < 0 ? bits ^ kMax : bits;
}
template <typename Float, typename Key>
HVD_KERNEL_INLINE Float from_key(Key key) {
  constexpr Key kMax = static_cast<Key>(~std::uint64_t{0} >> (65 - 8 * sizeof(Key)));
  return __builtin_bit_cast(Float, key < 0 ? key ^ kMax : key);
}

}  // namespace hvd::kernels
