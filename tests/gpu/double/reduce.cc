#include "reduce.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "backends/gpu/kernels/elements.h"

namespace simgpu {
namespace {

using hvd::kernels::narrow;
using hvd::kernels::widen;
using nccl::Op;

template <typename T>
T combine(Op op, T left, T right) {
  if constexpr (std::is_integral_v<T>) {
    if (op == Op::kMin) return std::min(left, right);
    if (op == Op::kMax) return std::max(left, right);
    const auto a = static_cast<std::uint64_t>(+left);  // So that it wraps.
    const auto b = static_cast<std::uint64_t>(+right);
    return static_cast<T>(op == Op::kProduct ? a * b : a + b);
  } else {
    const auto a = widen(left);
    const auto b = widen(right);
    auto value = op == Op::kProduct ? a * b : a + b;
    // These drop a NaN, as NCCL's do.
    if (op == Op::kMin) value = std::fmin(a, b);
    if (op == Op::kMax) value = std::fmax(a, b);
    narrow(value, left);
    return left;
  }
}

// For an average, NCCL scales floats before the sum, and divides integers after it.
template <typename T>
void reduce_as(const std::vector<Message>& parts, std::byte* result) {
  const Op op = parts[0].signature.op;
  T share{};
  if constexpr (!std::is_integral_v<T>) {
    narrow(1 / static_cast<decltype(widen(share))>(parts.size()), share);
  }
  for (std::size_t offset = 0; offset < parts[0].payload.size(); offset += sizeof(T)) {
    T total{};
    for (std::size_t rank = 0; rank < parts.size(); ++rank) {
      T value;
      std::memcpy(&value, &parts[rank].payload[offset], sizeof value);
      if (!std::is_integral_v<T> && op == Op::kAverage) value = combine(Op::kProduct, value, share);
      total = rank == 0 ? value : combine(op, total, value);
    }
    if constexpr (std::is_integral_v<T>) {
      if (op == Op::kAverage) total = static_cast<T>(total / static_cast<int>(parts.size()));
    }
    std::memcpy(result + offset, &total, sizeof total);
  }
}

struct Arithmetic {
  std::size_t size;
  decltype(&reduce) combine_all;
};

template <typename... Types>
constexpr std::array<Arithmetic, sizeof...(Types)> kArithmeticOf{
    {{sizeof(Types), reduce_as<Types>}...}};

const Arithmetic& arithmetic_of(nccl::Type type) {
  const auto& all =
      kArithmeticOf<std::int8_t, std::uint8_t, std::int32_t, std::uint32_t, std::int64_t,
                    std::uint64_t, hvd::kernels::Float16, float, double, hvd::kernels::Bfloat16>;
  const auto index = static_cast<std::size_t>(type);
  require(index < all.size(), "there is no type ", index);
  return all[index];
}

}  // namespace

std::size_t size_of(nccl::Type type) { return arithmetic_of(type).size; }

void reduce(const std::vector<Message>& parts, std::byte* result) {
  arithmetic_of(parts[0].signature.type).combine_all(parts, result);
}

}  // namespace simgpu
