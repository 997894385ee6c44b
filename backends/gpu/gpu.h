// One CUDA device as this process uses it: our stream on it, events, memory and kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backends/gpu/cuda_api.h"

namespace hvd {

// A place in a stream. It goes back to its pool when its last owner lets go.
using GpuEvent = std::shared_ptr<CUevent_st>;
// Device memory for use on our stream alone. It may be dropped as soon as that use is queued.
using GpuScratch = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Makes a context the thread's current one, and then puts back what the framework had there.
class CurrentContext {
 public:
  CurrentContext(const cuda::Api& api, cuda::Context context);
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  const cuda::Api* api_;
};

// Any thread may call it. It must outlive its events and memory. Only what says so makes the host
// wait, and the driver's errors are thrown.
class Gpu {
 public:
  enum class Kernel : std::uint8_t { kPack, kAdasum };

  // Throws an Error of kind kInvalidArgument if there is no such device.
  Gpu(const cuda::Api& api, int index);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  const cuda::Api& api() const { return api_; }
  int index() const { return index_; }
  const std::string& bus_id() const { return bus_id_; }
  cuda::Context context() const { return context_; }
  cuda::Stream stream() const { return stream_; }
  [[nodiscard]] CurrentContext make_current() const { return {api_, context_}; }

  bool is_capturing(cuda::Stream stream) const;
  GpuEvent record(cuda::Stream stream);
  void make_wait(cuda::Stream stream, const GpuEvent& event) const;
  // Likewise for all that any stream holds now. With an old driver, the host waits instead.
  void await_all_streams(cuda::Stream stream);
  // These two make the host wait: for the event, or for all that our stream holds.
  void await(const GpuEvent& event) const;
  void drain() { await(record(stream_)); }

  GpuScratch borrow(std::size_t bytes);
  // In the order of our stream, and of `stream`. Without memory pools, freeing makes the host wait.
  std::byte* allocate(std::size_t bytes) const;
  void free(std::byte* memory, cuda::Stream stream);

  // On our stream, unless another is given. With host memory that is not pinned, they may wait.
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) const;
  void copy(std::byte* to, const std::byte* from, std::size_t bytes, cuda::Stream stream) const;
  void upload(std::byte* to, const std::byte* from, std::size_t bytes) const;
  void download(std::byte* to, const std::byte* from, std::size_t bytes) const;

  // Why the kernels cannot be loaded, or nothing. The first call may take seconds, to compile them.
  const std::string& load_kernels();
  void launch(Kernel kernel, std::uint32_t blocks, void* arguments) const;

 private:
  GpuEvent take_event();
  void give_back(std::byte* memory, std::size_t size) noexcept;

  const cuda::Api api_;
  const int index_;
  cuda::Device device_ = 0;
  std::string bus_id_;
  bool has_memory_pools_ = false;
  cuda::Context context_ = nullptr;
  cuda::Stream stream_ = nullptr;

  std::once_flag kernels_loaded_;
  std::string kernel_refusal_;
  cuda::Function pack_ = nullptr;
  cuda::Function adasum_ = nullptr;

  std::mutex mutex_;  // For the rest.
  std::vector<cuda::Event> spare_events_;
  std::multimap<std::size_t, std::byte*> spare_memory_;  // By size.
  std::size_t spare_bytes_ = 0;
};

inline cuda::Address address_of(const std::byte* memory) {
  return reinterpret_cast<cuda::Address>(memory);
}

}  // namespace hvd
