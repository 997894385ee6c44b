// The product of complex numbers, the one reduction that cannot treat their parts separately.
#pragma once

#include "backends/reduce/reduce.h"

namespace hvd {

void multiply_complex(std::byte* result, std::span<const std::byte* const> sources,
                      std::size_t bytes, const Reduction& reduction);

}  // namespace hvd
