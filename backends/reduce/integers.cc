#include "backends/reduce/integers.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace hvd {
namespace {

template <typename T>
T scale(T value, double factor) {
  return factor == 1 ? value : truncate<T>(static_cast<double>(value) * factor);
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
      return scale(value, reduction.prescale);
    };
    T total = load(sources.front());
    for (const std::byte* source : sources.subspan(1)) {
      total = combine(total, load(source), reduction.op);
    }
    total = scale(total, reduction.postscale);
    std::memcpy(result + offset, &total, sizeof(T));
  }
}

// Calls visit() with a value of that type.
template <typename Visit>
void with_integer(DataType type, Visit visit) {
  switch (type) {
    case DataType::kInt8:
      return visit(std::int8_t{});
    case DataType::kInt16:
      return visit(std::int16_t{});
    case DataType::kUint16:
      return visit(std::uint16_t{});
    case DataType::kInt32:
      return visit(std::int32_t{});
    case DataType::kUint32:
      return visit(std::uint32_t{});
    case DataType::kInt64:
      return visit(std::int64_t{});
    case DataType::kUint64:
      return visit(std::uint64_t{});
    default:
      return visit(std::uint8_t{});
  }
}

template <bool kWidens>
void convert(const std::byte* from, std::byte* to, std::size_t count, const Reduction& reduction) {
  with_integer(reduction.type, [&]<typename T>(T /*type*/) {
    with_accumulator<T>(accumulator_for(reduction), [&]<typename Sum>(Sum /*type*/) {
      const IntegerAverage<T> average{kWidens ? reduction.prescale : reduction.postscale,
                                      reduction.divisor};
      for (std::size_t index = 0; index < count; ++index) {
        if constexpr (kWidens) {
          average.widen(reinterpret_cast<const T*>(from)[index], reinterpret_cast<Sum*>(to)[index]);
        } else {
          reinterpret_cast<T*>(to)[index] =
              average.narrow(reinterpret_cast<const Sum*>(from)[index]);
        }
      }
    });
  });
}

}  // namespace

void reduce_integers(std::byte* result, std::span<const std::byte* const> sources,
                     std::size_t bytes, const Reduction& reduction) {
  with_integer(reduction.type,
               [&]<typename T>(T /*type*/) { reduce_as<T>(result, sources, bytes, reduction); });
}

Accumulator accumulator_for(const Reduction& reduction) {
  using enum Accumulator;
  if (reduction.op != ReduceOp::kAverage || !is_integer(reduction.type)) return kNone;
  if (reduction.prescale != 1) return kFloat64;
  const std::size_t width = size_of(reduction.type);
  if (width == 8) return kQuotientAndRemainder;
  return width <= 2 && reduction.divisor <= 1 << 15 ? kInt32 : kInt64;
}

Reduction sum_of(Accumulator accumulator) {
  if (accumulator == Accumulator::kFloat64) return {DataType::kFloat64};
  return {accumulator == Accumulator::kInt32 ? DataType::kInt32 : DataType::kInt64};
}

void widen_integers(const std::byte* from, std::byte* to, std::size_t count,
                    const Reduction& average) {
  convert<true>(from, to, count, average);
}

void narrow_integers(const std::byte* from, std::byte* to, std::size_t count,
                     const Reduction& average) {
  convert<false>(from, to, count, average);
}

}  // namespace hvd
