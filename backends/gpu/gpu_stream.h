// One of our streams on a GPU, with its scratch memory and pinned host memory.
//
// Each process set has its own stream, and so has each direction between two ranks that send. So
// none of them waits behind another.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "backends/gpu/gpu.h"

namespace hvd {

// Pinned host memory for staged tensors, which a GPU can copy to and from asynchronously.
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

// Device memory for use on one GpuStream. It may be dropped as soon as that use is queued.
using GpuMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Any thread may queue work. One thread at a time may use the scratch and the pinned memory.
class GpuStream {
 public:
  explicit GpuStream(Gpu& gpu);
  GpuStream(const GpuStream&) = delete;
  GpuStream& operator=(const GpuStream&) = delete;
  ~GpuStream();

  Gpu& gpu() const { return *gpu_; }
  cuda::Stream handle() const { return handle_; }

  GpuEvent record() const { return gpu_->record(handle_); }
  void wait_for(const GpuEvent& event) const { gpu_->make_wait(handle_, event); }
  // Blocks the host until all work in the stream has finished.
  void drain() const { gpu_->await(record()); }

  // With host memory that is not pinned, an upload or a download may make the host wait.
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) const;
  void upload(std::byte* to, const std::byte* from, std::size_t bytes) const;
  void download(std::byte* to, const std::byte* from, std::size_t bytes) const;
  void zero(std::byte* memory, std::size_t bytes) const;
  void launch(Gpu::Kernel kernel, std::uint32_t blocks, void* arguments) const;

  // From the framework's allocator if there is one, and else from the driver. Null for 0 bytes.
  GpuMemory allocate(std::size_t bytes) const;
  // Splits the stream's one scratch buffer into parts of these sizes. A part of 0 bytes is null.
  // The next call may reallocate the buffer.
  template <typename... Sizes>
  std::array<std::byte*, sizeof...(Sizes)> scratch(Sizes... sizes) {
    std::byte* next = reserve_scratch((padded(sizes) + ...));
    return {(sizes == 0 ? nullptr : std::exchange(next, next + padded(sizes)))...};
  }
  // trim_scratch() frees the scratch buffer if it is too large to keep. release_scratch() always
  // does.
  void trim_scratch();
  void release_scratch();
  PinnedArena& pinned() { return pinned_; }

 private:
  // Every part is aligned as an allocation is, since NCCL is slower otherwise.
  static std::size_t padded(std::size_t bytes) { return (bytes + 255) / 256 * 256; }
  std::byte* reserve_scratch(std::size_t bytes);

  Gpu* const gpu_;
  cuda::Stream handle_ = nullptr;
  GpuMemory scratch_;
  std::size_t scratch_bytes_ = 0;
  PinnedArena pinned_;
};

}  // namespace hvd
