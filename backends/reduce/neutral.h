// The element that leaves a reduction's result as it is, for a rank that has nothing to add.
#pragma once

#include <cstddef>
#include <span>

#include "common/data_type.h"

namespace hvd {

// For Average and Adasum it is zero.
void fill_neutral(std::span<std::byte> bytes, DataType type, ReduceOp op);

}  // namespace hvd
