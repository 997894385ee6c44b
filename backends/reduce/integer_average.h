// The arithmetic of an integer average, whose sum is taken in a type that it cannot overflow.
// Plain C++, since the GPU kernels use it too.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hvd {

// The type that holds an element while the ranks sum it.
enum class Accumulator : std::uint8_t {
  kNone,
  kInt32,
  kInt64,
  kQuotientAndRemainder,  // Two int64, since no backend sums 128 bits.
  kFloat64,               // For prescaled elements, which may lie outside any integer type.
};

template <typename T>
struct QuotientAndRemainder {
  T quotient;
  T remainder;
};

template <typename T>
struct IntegerLimits {
  static constexpr bool kIsSigned = static_cast<T>(-1) < T{1};
  static constexpr T kMax =
      static_cast<T>(~std::uint64_t{0} >> (64 - 8 * sizeof(T) + (kIsSigned ? 1 : 0)));
  static constexpr T kMin = kIsSigned ? static_cast<T>(~kMax) : T{0};
};

// Rounds toward zero, and stops at the type's limits.
template <typename T>
constexpr T truncate(double value) {
  using Bounds = IntegerLimits<T>;
  if (value >= static_cast<double>(Bounds::kMax)) return Bounds::kMax;
  return value > static_cast<double>(Bounds::kMin) ? static_cast<T>(value) : Bounds::kMin;
}

// Converts between an element of type T and its accumulator. `factor` is the prescale factor on the
// way in, and the postscale factor on the way out.
template <typename T>
struct IntegerAverage {
  double factor = 1;
  std::int32_t ranks = 1;

  template <typename Sum>
  constexpr void widen(T value, Sum& to) const {
    to = static_cast<Sum>(value);  // NOLINT(bugprone-signed-char-misuse): it is a number.
  }
  constexpr void widen(T value, double& to) const {
    to = __builtin_trunc(static_cast<double>(value) * factor);
  }
  constexpr void widen(T value, QuotientAndRemainder<T>& to) const {
    to = {value / static_cast<T>(ranks), value % static_cast<T>(ranks)};
  }

  // A double is precise enough to divide any sum of 32-bit elements, for up to two million ranks.
  constexpr T narrow(double sum) const { return truncate<T>(sum * factor / ranks); }
  constexpr T narrow(QuotientAndRemainder<T> sum) const {
    if (factor != 1) {
      return narrow(static_cast<double>(sum.quotient) * ranks + static_cast<double>(sum.remainder));
    }
    const T mean = sum.quotient + sum.remainder / static_cast<T>(ranks);
    if constexpr (IntegerLimits<T>::kIsSigned) {
      const T rest = sum.remainder % ranks;
      if (mean > 0 && rest < 0) return mean - 1;
      if (mean < 0 && rest > 0) return mean + 1;
    }
    return mean;
  }
};

// Calls visit() with a value of the accumulator's type.
template <typename T, typename Visit>
constexpr void with_accumulator(Accumulator accumulator, Visit visit) {
  if (accumulator == Accumulator::kFloat64) return visit(double{});
  if constexpr (sizeof(T) == 8) {
    visit(QuotientAndRemainder<T>{});
  } else if constexpr (sizeof(T) == 4) {
    visit(std::int64_t{});
  } else {
    accumulator == Accumulator::kInt32 ? visit(std::int32_t{}) : visit(std::int64_t{});
  }
}

constexpr std::size_t size_of(Accumulator accumulator) {
  if (accumulator == Accumulator::kInt32) return 4;
  return accumulator == Accumulator::kQuotientAndRemainder ? 16 : 8;
}

}  // namespace hvd
