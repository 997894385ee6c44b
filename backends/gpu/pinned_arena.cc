#include "backends/gpu/pinned_arena.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/partition.h"

namespace hvd {
namespace {

constexpr std::size_t kSmallestBlock = std::size_t{1} << 20;

}  // namespace

PinnedArena::~PinnedArena() {
  try {
    const CurrentContext current = gpu_->make_current();
    for (const Block& block : blocks_) gpu_->api().free_pinned(block.memory);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its context has failed.
  }
}

std::byte* PinnedArena::take(std::size_t bytes) {
  bytes = whole_lines(bytes + kCacheLine - 1);
  auto block =
      std::ranges::find_if(blocks_, [&](const Block& it) { return it.size - it.used >= bytes; });
  if (block == blocks_.end()) {
    const std::size_t size =
        std::max(bytes, blocks_.empty() ? kSmallestBlock : 2 * blocks_.back().size);
    const CurrentContext current = gpu_->make_current();
    void* memory = nullptr;
    gpu_->api().check(gpu_->api().allocate_pinned(&memory, size, 0),
                      fmt::format("pin {} bytes of host memory", size));
    block = blocks_.insert(block, {static_cast<std::byte*>(memory), size, 0});
  }
  block->used += bytes;
  return block->memory + (block->used - bytes);
}

void PinnedArena::reset() {
  for (Block& block : blocks_) block.used = 0;
}

}  // namespace hvd
