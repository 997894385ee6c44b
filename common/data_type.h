// Element types and the ways to combine them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace hvd {

enum class DataType : std::uint8_t {
  kBool,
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
  kComplex64,
  kComplex128,
};
inline constexpr int kDataTypeCount = static_cast<int>(DataType::kComplex128) + 1;

constexpr bool is_integer(DataType type) {
  return type > DataType::kBool && type < DataType::kFloat16;
}
constexpr bool is_complex(DataType type) { return type >= DataType::kComplex64; }
constexpr bool is_real_float(DataType type) {
  return type >= DataType::kFloat16 && !is_complex(type);
}

// Adasum is not element-wise, so it is built on top of the backends, which never see it.
enum class ReduceOp : std::uint8_t { kAverage, kSum, kMin, kMax, kProduct, kAdasum };
inline constexpr int kReduceOpCount = static_cast<int>(ReduceOp::kAdasum) + 1;

std::size_t size_of(DataType type);
std::string_view name_of(DataType type);
std::string_view name_of(ReduceOp op);

}  // namespace hvd
