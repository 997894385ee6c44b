// The integer reductions that SIMD units lack: products, averages, and anything scaled.
#pragma once

#include "backends/reduce/integer_average.h"
#include "backends/reduce/reduce.h"

namespace hvd {

// Like reduce(), but not for averages. Sums and products wrap around. Scaling truncates toward
// zero, and saturates.
void reduce_integers(std::byte* result, std::span<const std::byte* const> sources,
                     std::size_t bytes, const Reduction& reduction);

// kNone unless it is an average of integers.
Accumulator accumulator_for(const Reduction& reduction);
// The reduction that sums such accumulators across ranks.
Reduction sum_of(Accumulator accumulator);

// The first and the last step of an average of `count` integers.
void widen_integers(const std::byte* from, std::byte* to, std::size_t count,
                    const Reduction& average);
void narrow_integers(const std::byte* from, std::byte* to, std::size_t count,
                     const Reduction& average);

}  // namespace hvd
