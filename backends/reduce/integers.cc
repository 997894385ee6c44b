#include "backends/reduce/integers.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace hvd {
namespace {

template <typename T>
T scale(T value, double factor, int divisor) {
  // Without a factor the division stays in integers: a double holds only 53 bits.
  using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
  if (factor == 1) return divisor == 1 ? value : static_cast<T>(Wide{value} / divisor);

  using Limits = std::numeric_limits<T>;
  const double scaled = static_cast<double>(value) * factor / divisor;
  if (scaled >= static_cast<double>(Limits::max())) return Limits::max();
  if (scaled <= static_cast<double>(Limits::min())) return Limits::min();
  return static_cast<T>(scaled);
}

template <typename T>
T combine(T left, T right, ReduceOp op) {
  if (op == ReduceOp::kMin) return std::min(left, right);
  if (op == ReduceOp::kMax) return std::max(left, right);
  T wrapped{};
  if (op == ReduceOp::kProduct) {
    __builtin_mul_overflow(left, right, &wrapped);
  } else {
    __builtin_add_overflow(left, right, &wrapped);
  }
  return wrapped;
}

template <typename T>
void reduce_as(std::byte* result, std::span<const std::byte* const> sources, std::size_t bytes,
               const Reduction reduction) {
  for (std::size_t offset = 0; offset < bytes; offset += sizeof(T)) {
    const auto load = [&](const std::byte* source) {
      T value{};
      std::memcpy(&value, source + offset, sizeof(T));
      return scale(value, reduction.prescale, 1);
    };
    T total = load(sources.front());
    for (const std::byte* source : sources.subspan(1)) {
      total = combine(total, load(source), reduction.op);
    }
    total = scale(total, reduction.postscale, reduction.divisor);
    std::memcpy(result + offset, &total, sizeof(T));
  }
}

auto kernel_for(DataType type) {
  switch (type) {
    case DataType::kInt8:
      return &reduce_as<std::int8_t>;
    case DataType::kInt16:
      return &reduce_as<std::int16_t>;
    case DataType::kUint16:
      return &reduce_as<std::uint16_t>;
    case DataType::kInt32:
      return &reduce_as<std::int32_t>;
    case DataType::kUint32:
      return &reduce_as<std::uint32_t>;
    case DataType::kInt64:
      return &reduce_as<std::int64_t>;
    case DataType::kUint64:
      return &reduce_as<std::uint64_t>;
    default:
      return &reduce_as<std::uint8_t>;
  }
}

}  // namespace

void reduce_integers(std::byte* result, std::span<const std::byte* const> sources,
                     std::size_t bytes, const Reduction& reduction) {
  kernel_for(reduction.type)(result, sources, bytes, reduction);
}

}  // namespace hvd
