// Tensor fusion: packs the tensors of agreed operations into as few transfers as possible.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/operation.h"

namespace hvd {

// One tensor of an operation.
struct Piece {
  Operation* operation = nullptr;
  std::size_t index = 0;

  Buffers& buffers() const { return operation->buffers[index]; }
  const TensorType& tensor() const { return operation->description.tensors[index]; }
};

// The pieces that go into one call of the backend. Never empty.
using Batch = std::vector<Piece>;

// The result depends only on what the ranks have agreed on, so all get the same batches. A batch
// holds up to `threshold` bytes, and a tensor of that size or of `alone_from` is sent alone. A
// batch cannot start before its last piece is ready, so it takes that piece's place in the order.
// Failed operations are left out.
std::vector<Batch> fuse(std::span<Operation* const> operations, std::size_t threshold,
                        std::size_t alone_from = SIZE_MAX);

}  // namespace hvd
