// Pinned host memory for staged tensors, which a GPU can copy to and from asynchronously.
#pragma once

#include <cstddef>
#include <vector>

#include "backends/gpu/gpu.h"

namespace hvd {

// It never shrinks, since freeing pinned memory waits for the whole device. Not thread-safe.
class PinnedArena {
 public:
  explicit PinnedArena(Gpu& gpu) : gpu_(&gpu) {}
  PinnedArena(const PinnedArena&) = delete;
  PinnedArena& operator=(const PinnedArena&) = delete;
  // The GPU must have finished with the memory.
  ~PinnedArena();

  std::byte* take(std::size_t bytes);
  // Makes all memory available again. The host must wait for the GPU's stream before it writes
  // there.
  void reset();

 private:
  struct Block {
    std::byte* memory;
    std::size_t size;
    std::size_t used;
  };

  Gpu* gpu_;
  std::vector<Block> blocks_;
};

}  // namespace hvd
