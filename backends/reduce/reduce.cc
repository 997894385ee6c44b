#include "backends/reduce/reduce.h"

#include <array>
#include <bit>
#include <type_traits>

#include "backends/reduce/complex.h"
#include "backends/reduce/integers.h"

// Highway compiles the rest of this file once per instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/reduce/reduce.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

#include "backends/reduce/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace hvd::HWY_NAMESPACE {
namespace {

using Sources = std::span<const std::byte* const>;

template <typename Lane>
struct Scaling {
  Lane before = 1;
  Lane after = 1;
  Lane divisor = 1;
};

template <typename Lane>
Scaling<Lane> scaling_of(const Reduction& reduction) {
  // Multiply by the reciprocal only for a power of two, where it is exact: 49 ones must average to
  // 1.
  const int folded =
      std::has_single_bit(static_cast<unsigned>(reduction.divisor)) ? reduction.divisor : 1;
  const int remaining = reduction.divisor / folded;
  return {static_cast<Lane>(reduction.prescale), static_cast<Lane>(reduction.postscale / folded),
          static_cast<Lane>(remaining)};
}

template <ReduceOp kOp, typename V>
HWY_INLINE V combine(V left, V right) {
  if constexpr (kOp == ReduceOp::kSum) {
    return hn::Add(left, right);
  } else if constexpr (kOp == ReduceOp::kProduct) {
    return hn::Mul(left, right);
  } else if constexpr (std::is_floating_point_v<hn::TFromV<V>>) {
    // Processors differ on NaN and on signed zeros in their own minimum and maximum.
    const auto wins = kOp == ReduceOp::kMin ? hn::Lt(right, left) : hn::Gt(right, left);
    return hn::IfThenElse(hn::Or(wins, hn::IsNaN(right)), right, left);
  } else {
    return kOp == ReduceOp::kMin ? hn::Min(left, right) : hn::Max(left, right);
  }
}

template <typename D>
HWY_INLINE hn::Vec<D> scale(D d, hn::Vec<D> value, hn::TFromD<D> factor, hn::TFromD<D> divisor) {
  if constexpr (std::is_floating_point_v<hn::TFromD<D>>) {
    if (factor != 1 && divisor != 1) {
      // Dividing last gives the least rounding error, but the product may overflow where the result
      // does not.
      const auto product = hn::Mul(value, hn::Set(d, factor));
      const auto divided_first = hn::Mul(hn::Div(value, hn::Set(d, divisor)), hn::Set(d, factor));
      return hn::IfThenElse(hn::IsInf(product), divided_first,
                            hn::Div(product, hn::Set(d, divisor)));
    }
    if (factor != 1) value = hn::Mul(value, hn::Set(d, factor));
    if (divisor != 1) value = hn::Div(value, hn::Set(d, divisor));
  }
  return value;
}

// Reduces whole vectors of D from `offset` on, and returns where it stopped.
template <typename Format, ReduceOp kOp, typename D, typename SourceList>
HWY_INLINE std::size_t reduce_vectors(D d, std::byte* result, const SourceList sources,
                                      std::size_t offset, std::size_t bytes,
                                      const Scaling<hn::TFromD<D>> scaling) {
  const std::size_t step = hn::Lanes(d) * sizeof(typename Format::Stored);
  for (; offset + step <= bytes; offset += step) {
    auto total = scale(d, Format::load(d, sources[0] + offset), scaling.before, 1);
    for (std::size_t source = 1; source < sources.size(); ++source) {
      const auto next = Format::load(d, sources[source] + offset);
      total = combine<kOp>(total, scale(d, next, scaling.before, 1));
    }
    Format::store(scale(d, total, scaling.after, scaling.divisor), d, result + offset);
  }
  return offset;
}

template <typename Format, ReduceOp kOp>
void reduce_with(std::byte* result, Sources sources, std::size_t bytes,
                 const Reduction& reduction) {
  using Lane = typename Format::Lane;
  const hn::ScalableTag<Lane> wide;
  const auto scaling = scaling_of<Lane>(reduction);
  std::size_t done = 0;
  if (sources.size() == 2) {
    // The commonest case keeps its pointers in registers.
    const std::array pair{sources[0], sources[1]};
    done = reduce_vectors<Format, kOp>(wide, result, pair, 0, bytes, scaling);
  } else {
    done = reduce_vectors<Format, kOp>(wide, result, sources, 0, bytes, scaling);
  }
  reduce_vectors<Format, kOp>(hn::CappedTag<Lane, 1>(), result, sources, done, bytes, scaling);
}

using Kernel = void (*)(std::byte*, Sources, std::size_t, const Reduction&);

template <typename Format>
Kernel kernel_for(const Reduction& reduction) {
  if constexpr (std::is_floating_point_v<typename Format::Lane>) {
    if (reduction.op == ReduceOp::kProduct) return &reduce_with<Format, ReduceOp::kProduct>;
  } else if (reduction.op == ReduceOp::kProduct || reduction.prescale != 1 ||
             reduction.postscale != 1) {
    return &reduce_integers;
  }
  if (reduction.op == ReduceOp::kMin) return &reduce_with<Format, ReduceOp::kMin>;
  if (reduction.op == ReduceOp::kMax) return &reduce_with<Format, ReduceOp::kMax>;
  return &reduce_with<Format, ReduceOp::kSum>;
}

Kernel choose_kernel(const Reduction& reduction) {
  // Complex numbers are summed part by part.
  if (is_complex(reduction.type) && reduction.op == ReduceOp::kProduct) return &multiply_complex;
  switch (reduction.type) {
    case DataType::kBool:
    case DataType::kUint8:
      return kernel_for<Plain<std::uint8_t>>(reduction);
    case DataType::kInt8:
      return kernel_for<Plain<std::int8_t>>(reduction);
    case DataType::kInt16:
      return kernel_for<Plain<std::int16_t>>(reduction);
    case DataType::kUint16:
      return kernel_for<Plain<std::uint16_t>>(reduction);
    case DataType::kInt32:
      return kernel_for<Plain<std::int32_t>>(reduction);
    case DataType::kUint32:
      return kernel_for<Plain<std::uint32_t>>(reduction);
    case DataType::kInt64:
      return kernel_for<Plain<std::int64_t>>(reduction);
    case DataType::kUint64:
      return kernel_for<Plain<std::uint64_t>>(reduction);
    case DataType::kFloat16:
      return kernel_for<Float16>(reduction);
    case DataType::kBfloat16:
      return kernel_for<Bfloat16>(reduction);
    case DataType::kFloat32:
    case DataType::kComplex64:
      return kernel_for<Plain<float>>(reduction);
    case DataType::kFloat64:
    case DataType::kComplex128:
      break;
  }
  return kernel_for<Plain<double>>(reduction);
}

template <typename From, typename To>
void convert_with(const std::byte* from, std::byte* to, std::size_t count) {
  std::size_t done = 0;
  const auto convert_vectors = [&](auto d) HWY_ATTR {
    for (; done + hn::Lanes(d) <= count; done += hn::Lanes(d)) {
      To::store(From::load(d, from + done * sizeof(typename From::Stored)), d,
                to + done * sizeof(typename To::Stored));
    }
  };
  convert_vectors(hn::ScalableTag<float>());
  convert_vectors(hn::CappedTag<float, 1>());
}

template <typename Format>
void convert_half(const std::byte* from, std::byte* to, std::size_t count, bool widens) {
  if (widens) return convert_with<Format, Plain<float>>(from, to, count);
  convert_with<Plain<float>, Format>(from, to, count);
}

void convert_halves(DataType type, const std::byte* from, std::byte* to, std::size_t count,
                    bool widens) {
  if (type == DataType::kFloat16) return convert_half<Float16>(from, to, count, widens);
  convert_half<Bfloat16>(from, to, count, widens);
}

}  // namespace
}  // namespace hvd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hvd {
namespace {

HWY_EXPORT(choose_kernel);
HWY_EXPORT(convert_halves);

// For booleans, a sum means "any", which is the maximum. A product or a truncated mean is "all",
// the minimum.
Reduction as_bytes(ReduceOp op) {
  const bool any = op == ReduceOp::kSum || op == ReduceOp::kMax;
  return {DataType::kUint8, any ? ReduceOp::kMax : ReduceOp::kMin};
}

}  // namespace

void reduce(std::byte* result, std::span<const std::byte* const> sources, std::size_t bytes,
            const Reduction& reduction) {
  const Reduction actual = reduction.type == DataType::kBool ? as_bytes(reduction.op) : reduction;
  HWY_DYNAMIC_DISPATCH(choose_kernel)(actual)(result, sources, bytes, actual);
}

void widen_halves(DataType type, const std::byte* from, std::span<float> to) {
  HWY_DYNAMIC_DISPATCH(convert_halves)(type, from, std::as_writable_bytes(to).data(), to.size(),
                                       true);
}

void narrow_to_halves(DataType type, std::span<const float> from, std::byte* to) {
  HWY_DYNAMIC_DISPATCH(convert_halves)(type, std::as_bytes(from).data(), to, from.size(), false);
}

}  // namespace hvd
#endif
