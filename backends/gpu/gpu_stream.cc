#include "backends/gpu/gpu_stream.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "backends/gpu/kernels/elements.h"
#include "backends/interface/spans.h"
#include "common/error.h"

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

namespace {

// Between these sizes the scratch buffer doubles, so a training loop soon allocates nothing more.
constexpr std::size_t kSmallestScratch = std::size_t{1} << 20;
constexpr std::size_t kLargestKeptScratch = std::size_t{64} << 20;

}  // namespace

GpuStream::GpuStream(Gpu& gpu) : gpu_(&gpu), pinned_(gpu) {
  const CurrentContext current = gpu.make_current();
  const cuda::Api& api = gpu.api();
  int lowest = 0;
  int highest = 0;
  api.check(api.get_priority_range(&lowest, &highest), "read a GPU's priorities");
  api.check(api.create_stream(&handle_, cuda::kStreamNonBlocking, highest), "make a stream");
}

GpuStream::~GpuStream() { gpu_->api().destroy_stream(handle_); }

void GpuStream::copy(std::byte* to, const std::byte* from, std::size_t bytes) const {
  gpu_->copy(to, from, bytes, handle_);
}

void GpuStream::upload(std::byte* to, const std::byte* from, std::size_t bytes) const {
  if (bytes == 0) return;
  const CurrentContext current = gpu_->make_current();
  gpu_->api().check(gpu_->api().upload(address_of(to), from, bytes, handle_), "copy to a GPU");
}

void GpuStream::download(std::byte* to, const std::byte* from, std::size_t bytes) const {
  if (bytes == 0) return;
  const CurrentContext current = gpu_->make_current();
  gpu_->api().check(gpu_->api().download(to, address_of(from), bytes, handle_), "copy from a GPU");
}

void GpuStream::zero(std::byte* memory, std::size_t bytes) const {
  const CurrentContext current = gpu_->make_current();
  gpu_->api().check(gpu_->api().fill(address_of(memory), 0, bytes, handle_), "zero GPU memory");
}

void GpuStream::launch(Gpu::Kernel kernel, std::uint32_t blocks, void* arguments) const {
  const CurrentContext current = gpu_->make_current();
  gpu_->api().check(
      gpu_->api().launch(gpu_->function_of(kernel), blocks, 1, 1, kernels::kBlockThreads, 1, 1, 0,
                         handle_, &arguments, nullptr),
      "launch a kernel");
}

GpuMemory GpuStream::allocate(std::size_t bytes) const {
  if (bytes == 0) return nullptr;
  const auto framework = gpu_->allocator();
  if (!framework) {
    return {gpu_->allocate(bytes, handle_), [this](std::byte* memory) {
              try {
                gpu_->free(memory, handle_);
              } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next call fails too.
              }
            }};
  }
  GpuMemory memory(
      static_cast<std::byte*>(framework->allocate(gpu_->index(), bytes, handle_)),
      [this, framework](std::byte* used) { framework->release(gpu_->index(), used, handle_); });
  if (!memory) {
    throw Error(ErrorKind::kSystem,
                fmt::format("cannot allocate {} bytes on GPU {}: the framework has no memory left",
                            bytes, gpu_->index()));
  }
  return memory;
}

std::byte* GpuStream::reserve_scratch(std::size_t bytes) {
  if (bytes > scratch_bytes_) {
    release_scratch();
    const std::size_t size =
        bytes > kLargestKeptScratch ? bytes : std::bit_ceil(std::max(bytes, kSmallestScratch));
    scratch_ = allocate(size);
    scratch_bytes_ = size;
  }
  return scratch_.get();
}

void GpuStream::trim_scratch() {
  if (scratch_bytes_ > kLargestKeptScratch) release_scratch();
}

void GpuStream::release_scratch() {
  scratch_.reset();
  scratch_bytes_ = 0;
}

}  // namespace hvd
