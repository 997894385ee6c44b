// The integer reductions that SIMD units lack: products, and anything scaled or divided.
#pragma once

#include "backends/reduce/reduce.h"

namespace hvd {

// As reduce(). Sums and products wrap; scaling truncates toward zero, and saturates.
void reduce_integers(std::byte* result, std::span<const std::byte* const> sources,
                     std::size_t bytes, const Reduction& reduction);

}  // namespace hvd
