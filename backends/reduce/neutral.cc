#include "backends/reduce/neutral.h"

#include <algorithm>
#include <complex>
#include <cstring>
#include <limits>

#include "backends/reduce/reduce.h"

namespace hvd {
namespace {

template <typename T>
T neutral(ReduceOp op) {
  using Limits = std::numeric_limits<T>;
  if (op == ReduceOp::kProduct) return T{1};
  if (op == ReduceOp::kMin) return Limits::has_infinity ? Limits::infinity() : Limits::max();
  return static_cast<T>(Limits::has_infinity ? -Limits::infinity() : Limits::lowest());
}

template <typename T>
void fill(std::span<std::byte> bytes, T element) {
  for (std::size_t offset = 0; offset < bytes.size(); offset += sizeof(T)) {
    std::memcpy(&bytes[offset], &element, sizeof(T));
  }
}

std::uint16_t neutral_half(DataType type, ReduceOp op) {
  const auto wide = neutral<float>(op);
  std::uint16_t bits = 0;
  narrow_to_halves(type, {&wide, 1}, reinterpret_cast<std::byte*>(&bits));
  return bits;
}

}  // namespace

void fill_neutral(std::span<std::byte> bytes, DataType type, ReduceOp op) {
  if (op != ReduceOp::kMin && op != ReduceOp::kMax && op != ReduceOp::kProduct) {
    std::ranges::fill(bytes, std::byte{0});
    return;
  }
  switch (type) {
    case DataType::kBool:
      return fill(bytes, op != ReduceOp::kMax);
    case DataType::kInt8:
      return fill(bytes, neutral<std::int8_t>(op));
    case DataType::kUint8:
      return fill(bytes, neutral<std::uint8_t>(op));
    case DataType::kInt16:
      return fill(bytes, neutral<std::int16_t>(op));
    case DataType::kUint16:
      return fill(bytes, neutral<std::uint16_t>(op));
    case DataType::kInt32:
      return fill(bytes, neutral<std::int32_t>(op));
    case DataType::kUint32:
      return fill(bytes, neutral<std::uint32_t>(op));
    case DataType::kInt64:
      return fill(bytes, neutral<std::int64_t>(op));
    case DataType::kUint64:
      return fill(bytes, neutral<std::uint64_t>(op));
    case DataType::kFloat16:
    case DataType::kBfloat16:
      return fill(bytes, neutral_half(type, op));
    case DataType::kFloat32:
      return fill(bytes, neutral<float>(op));
    case DataType::kFloat64:
      return fill(bytes, neutral<double>(op));
    case DataType::kComplex64:  // Complex numbers have no minimum or maximum, so this is a product.
      return fill(bytes, std::complex<float>(1));
    case DataType::kComplex128:
      return fill(bytes, std::complex<double>(1));
  }
}

}  // namespace hvd
