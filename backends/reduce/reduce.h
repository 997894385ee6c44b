// Element-wise reduction of arrays, with SIMD code chosen for this processor at run time.
#pragma once

#include <cstddef>
#include <span>

#include "common/data_type.h"

namespace hvd {

// postscale * op(prescale * source, ...) / divisor
struct Reduction {
  DataType type = DataType::kFloat32;
  ReduceOp op = ReduceOp::kSum;  // Average is a sum that is divided by `divisor`.
  double prescale = 1;
  double postscale = 1;
  int divisor = 1;  // reduce() and the CPU backends divide only floats: see backends/averages.h.

  bool operator==(const Reduction&) const = default;

  // For a reduction in several steps, of which only the first and the last scale.
  Reduction without_prescale() const { return {type, op, 1, postscale, divisor}; }
  Reduction without_postscale() const { return {type, op, prescale, 1, 1}; }
  Reduction without_scaling() const { return {type, op}; }
};

// Combines the sources from first to last. Every instruction set gives the same bits, except for
// which NaN results where two meet. 16-bit floats are widened to float32 and rounded once. Nothing
// need be aligned, and `result` may be a source.
void reduce(std::byte* result, std::span<const std::byte* const> sources, std::size_t bytes,
            const Reduction& reduction);

// These convert between float32 and `type`, which is one of the 16-bit floats.
void widen_halves(DataType type, const std::byte* from, std::span<float> to);
void narrow_to_halves(DataType type, std::span<const float> from, std::byte* to);

}  // namespace hvd
