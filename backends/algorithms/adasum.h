// Adasum, on any backend: a sum in which two vectors count for less the more they are alike.
//
//   a + b = (1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b
//
// for neighbouring ranks, then for neighbouring pairs, and so on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/interface/backend.h"

namespace hvd {

// A tensor without an input and an output counts as zeros, and its result is discarded.
struct AdasumTensor {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;  // May be the input.
  std::size_t bytes = 0;
};

// Each tensor is a separate vector, whose result does not depend on the others. `size` must be a
// power of two, and the type a real float. The computation is in float64, and rounds once.
//
// `teams` optionally gives each member's team, numbered from 0. Adasum then combines the teams'
// means, and the number of teams must be a power of two instead.
//
// A member holds about `window_bytes` of all members' data at once. Larger data is transferred
// again for each level of the tree, with the same result.
void adasum(Backend& backend, int rank, int size, std::span<const AdasumTensor> tensors,
            const Reduction& reduction, std::span<const int> teams = {},
            std::size_t window_bytes = SIZE_MAX);

}  // namespace hvd
