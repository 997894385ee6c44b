#include "one_bit/kernels.h"

#include <algorithm>
#include <bit>
#include <limits>

// Highway compiles the rest of this file once per instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "one_bit/kernels.cc"
#include <hwy/foreach_target.h>

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace hvd::python::one_bit::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

static_assert(std::endian::native == std::endian::little, "Masks are moved as words");

// The signs of a vector must not straddle two words.
constexpr std::size_t kWordBits = 32;
constexpr std::size_t kMostLanes = 16;
using Wide = hn::CappedTag<float, kMostLanes>;
using Single = hn::CappedTag<float, 1>;

// Calls `visit(d, index)` for whole vectors from `begin` on, and then for single elements.
template <typename Visit>
HWY_INLINE void for_vectors(std::size_t begin, std::size_t end, Visit visit) {
  const std::size_t lanes = hn::Lanes(Wide());
  for (; begin + lanes <= end; begin += lanes) visit(Wide(), begin);
  for (; begin < end; ++begin) visit(Single(), begin);
}

template <typename D>
HWY_INLINE hn::Vec<D> times(D d, hn::Vec<D> value, double factor) {
  return hn::Mul(value, hn::Set(d, static_cast<float>(factor)));
}

template <typename D>
HWY_INLINE hn::Vec<D> blend(D d, hn::Vec<D> average, hn::Vec<D> latest, double beta) {
  return hn::Add(times(d, average, beta), times(d, latest, 1 - beta));
}

template <typename D>
HWY_INLINE hn::Vec<D> unpack(D d, const Packet* packets, std::size_t index) {
  const Packet& packet = packets[index / kBlock];
  const std::uint64_t bits = packet.signs[index % kBlock / kWordBits] >> (index % kWordBits);
  const auto is_negative = hn::LoadMaskBits(d, reinterpret_cast<const std::uint8_t*>(&bits));
  return hn::IfThenElse(is_negative, hn::Set(d, -packet.scale), hn::Set(d, packet.scale));
}

HWY_INLINE float mean_magnitude(const float* values, std::size_t count) {
  const Wide d;
  auto sums = hn::Zero(d);
  std::size_t done = 0;
  for (; done + hn::Lanes(d) <= count; done += hn::Lanes(d)) {
    sums = hn::Add(sums, hn::Abs(hn::LoadU(d, values + done)));
  }
  float sum = hn::GetLane(hn::SumOfLanes(d, sums));
  for (; done < count; ++done) sum += std::max(values[done], -values[done]);
  return sum / static_cast<float>(count);
}

// Compresses `value(d, index)` plus `error`. A block stays in the cache, so memory is read only
// once.
template <typename Value>
HWY_INLINE void compress(float* error, Packet* packets, std::size_t count, Value value) {
  for (std::size_t begin = 0; begin < count; begin += kBlock) {
    const std::size_t end = std::min(begin + kBlock, count);
    for_vectors(begin, end, [&](auto d, std::size_t at) HWY_ATTR {
      hn::StoreU(hn::Add(value(d, at), hn::LoadU(d, error + at)), d, error + at);
    });
    Packet packet{.signs = {}, .scale = mean_magnitude(error + begin, end - begin)};
    for_vectors(begin, end, [&](auto d, std::size_t at) HWY_ATTR {
      const auto wanted = hn::LoadU(d, error + at);
      const auto is_negative = hn::Lt(wanted, hn::Zero(d));
      std::uint64_t bits = 0;
      hn::StoreMaskBits(d, is_negative, reinterpret_cast<std::uint8_t*>(&bits));
      packet.signs[at % kBlock / kWordBits] |= static_cast<std::uint32_t>(bits << (at % kWordBits));
      const auto scale = hn::Set(d, packet.scale);
      const auto sent = hn::IfThenElse(is_negative, hn::Neg(scale), scale);
      hn::StoreU(hn::Sub(wanted, sent), d, error + at);
    });
    packets[begin / kBlock] = packet;
  }
}

// Each kernel takes its job by value, so that the compiler knows that no store changes it.

void run_moments(const Moments job, std::size_t count) {
  for_vectors(0, count, [&](auto d, std::size_t at) HWY_ATTR {
    const auto gradient = hn::LoadU(d, job.gradient + at);
    const auto square = hn::Mul(gradient, gradient);
    const auto variance = blend(d, hn::LoadU(d, job.variance + at), square, job.beta2);
    const auto deviation = hn::Sqrt(times(d, variance, 1 / job.correction));
    const auto divisor = hn::Add(deviation, hn::Set(d, static_cast<float>(job.epsilon)));
    hn::StoreU(blend(d, hn::LoadU(d, job.mean + at), gradient, job.beta1), d, job.mean + at);
    hn::StoreU(variance, d, job.variance + at);
    hn::StoreU(hn::Div(hn::Set(d, 1.0F), divisor), d, job.preconditioner + at);
  });
}

void run_packing(const Packing job, std::size_t count) {
  compress(job.error, job.packets, count, [&](auto d, std::size_t at) HWY_ATTR {
    const auto gradient =
        hn::Mul(hn::LoadU(d, job.gradient + at), hn::LoadU(d, job.preconditioner + at));
    const auto momentum = blend(d, hn::LoadU(d, job.momentum + at), gradient, job.beta1);
    const auto bound = hn::Set(d, static_cast<float>(job.bound));
    return hn::Min(hn::Max(momentum, hn::Neg(bound)), bound);
  });
}

void run_combining(const Combining job, std::size_t count) {
  compress(job.error, job.packets, count, [&](auto d, std::size_t at) HWY_ATTR {
    auto sum = hn::Zero(d);
    for (std::size_t sender = 0; sender < job.senders; ++sender) {
      sum = hn::Add(sum, unpack(d, job.received + sender * job.stride, at));
    }
    return hn::Div(sum, hn::Set(d, static_cast<float>(job.senders)));
  });
}

float run_tracking(const Tracking job, std::size_t count) {
  std::array<float, kMostLanes> least;
  least.fill(std::numeric_limits<float>::infinity());
  for_vectors(0, count, [&](auto d, std::size_t at) HWY_ATTR {
    const auto carried = times(d, hn::LoadU(d, job.momentum + at), job.beta1);
    const auto gradient =
        times(d, hn::Sub(unpack(d, job.packets, at), carried), 1 / (1 - job.beta1));
    const auto square = hn::Mul(gradient, gradient);
    const auto variance = blend(d, hn::LoadU(d, job.variance + at), square, job.beta2);
    hn::StoreU(variance, d, job.variance + at);
    if (job.packets[at / kBlock].scale == 0) return;
    hn::StoreU(hn::Min(variance, hn::LoadU(d, least.data())), d, least.data());
  });
  return std::ranges::min(least);
}

void run_descent(const Descent job, std::size_t count) {
  for_vectors(0, count, [&](auto d, std::size_t at) HWY_ATTR {
    const auto momentum = unpack(d, job.packets, at);
    const auto retained = times(d, hn::LoadU(d, job.weights + at), job.retention);
    hn::StoreU(momentum, d, job.momentum + at);
    hn::StoreU(hn::Sub(retained, times(d, momentum, job.step_size)), d, job.weights + at);
  });
}

}  // namespace
}  // namespace hvd::python::one_bit::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace hvd::python::one_bit {
namespace {

HWY_EXPORT(run_moments);
HWY_EXPORT(run_packing);
HWY_EXPORT(run_combining);
HWY_EXPORT(run_tracking);
HWY_EXPORT(run_descent);

}  // namespace

void update_moments(const Moments& job, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(run_moments)(job, count);
}

void pack(const Packing& job, std::size_t count) { HWY_DYNAMIC_DISPATCH(run_packing)(job, count); }

void combine(const Combining& job, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(run_combining)(job, count);
}

float track_variance(const Tracking& job, std::size_t count) {
  return HWY_DYNAMIC_DISPATCH(run_tracking)(job, count);
}

void descend(const Descent& job, std::size_t count) {
  HWY_DYNAMIC_DISPATCH(run_descent)(job, count);
}

double sum_of_squares(const float* values, std::size_t count) {
  // The order of the additions must not depend on the width of a vector.
  std::array<double, 4> sums{};
  const auto square = [values](std::size_t at) { return double{values[at]} * values[at]; };
  std::size_t done = 0;
  for (; done + sums.size() <= count; done += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += square(done + lane);
  }
  for (; done < count; ++done) sums[0] += square(done);
  return sums[0] + sums[1] + sums[2] + sums[3];
}

const char* use_instruction_set(std::size_t index) {
  hwy::SetSupportedTargetsForTest(0);
  const auto targets = hwy::SupportedAndGeneratedTargets();
  if (index >= targets.size()) return nullptr;
  hwy::SetSupportedTargetsForTest(targets[index]);
  return hwy::TargetName(targets[index]);
}

}  // namespace hvd::python::one_bit
#endif
