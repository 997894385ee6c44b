// Produces the neutral element of a reduction, which a rank with no data contributes.
#pragma once

#include <cstddef>
#include <span>

#include "common/data_type.h"

namespace hvd {

// For Average and Adasum it is zero.
void fill_neutral(std::span<std::byte> bytes, DataType type, ReduceOp op);

}  // namespace hvd
