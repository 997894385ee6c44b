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
};
inline constexpr int kDataTypeCount = static_cast<int>(DataType::kFloat64) + 1;

enum class ReduceOp : std::uint8_t { kAverage, kSum, kMin, kMax, kProduct };
inline constexpr int kReduceOpCount = static_cast<int>(ReduceOp::kProduct) + 1;

std::size_t size_of(DataType type);
std::string_view name_of(DataType type);
std::string_view name_of(ReduceOp op);

}  // namespace hvd
