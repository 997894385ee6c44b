// Adasum, on any backend: a sum in which two vectors count for less the more they are alike.
//
//   a + b = (1 - a.b / (2 a.a)) a + (1 - a.b / (2 b.b)) b
//
// for neighbouring ranks, then for neighbouring pairs, and so on.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "backends/backend.h"

namespace hvd {

// Without an input and an output, it is zeros whose result nobody wants.
struct AdasumTensor {
  const std::byte* input = nullptr;
  std::byte* output = nullptr;  // May be the input.
  std::size_t bytes = 0;
};

// Each tensor is a vector of its own, and its result does not depend on the others. `size` is a
// power of two, and the type is a real float. It computes in float64, and rounds once.
//
// With `teams`, which numbers each member's from 0, a team's mean stands for its members. Then it
// is the number of teams that must be a power of two.
//
// A member holds about `window_bytes` of all members' data at once. If there is more, it moves once
// more for each level of the tree. The result is the same.
void adasum(Backend& backend, int rank, int size, std::span<const AdasumTensor> tensors,
            const Reduction& reduction, std::span<const int> teams = {},
            std::size_t window_bytes = SIZE_MAX);

}  // namespace hvd
