// The kernel that combines two vectors by Adasum, in steps that are launched one after the other.
//
// Its sums use no atomics and a fixed order, so the same vectors always give the same bits.
#pragma once

#include <cstdint>

#include "backends/gpu/kernels/pack.h"

namespace hvd::kernels {

struct Products {
  double ab;
  double aa;
  double bb;
};

struct AdasumArguments {
  enum class Step : std::uint8_t {
    kMultiply,  // Computes `lanes` partial sums, each over every lanes-th element of a and b.
    kFold,      // Reduces the first `count` partial sums to `lanes` sums.
    kCombine,   // Overwrites a with the result, using the first sum.
  };

  Step step = Step::kMultiply;
  Format format = Format::kFloat32;  // The format of a and b: any float except float16.
  std::uint32_t lanes = 0;           // How many threads take part.
  std::uint64_t count = 0;
  std::uint64_t a = 0;
  std::uint64_t b = 0;
  std::uint64_t sums = 0;  // The address of an array of Products.
};

// A vector that is practically zero has no direction, so its weight is 1.
HVD_KERNEL_INLINE double adasum_weight(double dot, double norm_squared) {
  return norm_squared < 0x1p-1022 ? 1 : 1 - (dot / (2 * norm_squared));
}

template <typename Element>
HVD_KERNEL_INLINE void adasum_as(const AdasumArguments& call, std::uint32_t lane) {
  Element* a = at<Element>(call.a);
  const Element* b = at<Element>(call.b);
  Products* sums = at<Products>(call.sums);
  if (call.step == AdasumArguments::Step::kCombine) {
    const double a_weight = adasum_weight(sums->ab, sums->aa);
    const double b_weight = adasum_weight(sums->ab, sums->bb);
    for (std::uint64_t index = lane; index < call.count; index += call.lanes) {
      const double value = (a_weight * widen(a[index])) + (b_weight * widen(b[index]));
      narrow(static_cast<decltype(widen(*b))>(value), a[index]);
    }
    return;
  }
  Products total{0, 0, 0};
  for (std::uint64_t index = lane; index < call.count; index += call.lanes) {
    Products next{0, 0, 0};
    if (call.step == AdasumArguments::Step::kFold) {
      next = sums[index];
    } else {
      const double left = widen(a[index]);
      const double right = widen(b[index]);
      next = {left * right, left * left, right * right};
    }
    total = {total.ab + next.ab, total.aa + next.aa, total.bb + next.bb};
  }
  sums[lane] = total;
}

HVD_KERNEL_INLINE void adasum(const AdasumArguments& call, Thread thread) {
  const std::uint32_t lane = (thread.block * kBlockThreads) + thread.index;
  if (lane >= call.lanes) return;
  if (call.format == Format::kBfloat16) return adasum_as<Bfloat16>(call, lane);
  if (call.format == Format::kFloat32) return adasum_as<float>(call, lane);
  adasum_as<double>(call, lane);
}

}  // namespace hvd::kernels
