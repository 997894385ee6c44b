// One CUDA device as this process uses it: its streams, events, memory and kernels.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backends/gpu/cuda_api.h"

namespace hvd {

// A position in a stream. The event returns to its pool when the last reference is dropped.
using GpuEvent = std::shared_ptr<CUevent_st>;

// The framework's allocator, as hvd_gpu_allocator in hvd.h describes it.
struct GpuAllocator {
  std::function<void*(int device, std::size_t bytes, cuda::Stream stream)> allocate;
  std::function<void(int device, void* memory, cuda::Stream stream)> release;
};

class GpuStream;

// Makes a context the thread's current one, and afterwards restores that of the framework.
class CurrentContext {
 public:
  CurrentContext(const cuda::Api& api, cuda::Context context);
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  const cuda::Api* api_;
};

// Any thread may call it. It must outlive its streams and events. A method blocks the host only if
// its comment says so. The driver's errors are thrown.
class Gpu {
 public:
  enum class Kernel : std::uint8_t { kPack, kAdasum };

  // Throws an Error of kind kInvalidArgument if there is no such device.
  Gpu(const cuda::Api& api, int index, std::shared_ptr<const GpuAllocator> allocator);
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu();

  const cuda::Api& api() const { return api_; }
  int index() const { return index_; }
  const std::string& bus_id() const { return bus_id_; }
  cuda::Context context() const { return context_; }
  [[nodiscard]] CurrentContext make_current() const { return {api_, context_}; }

  // Returns a stream for exclusive use. Streams are pooled, since frameworks remember those that
  // they have seen.
  std::shared_ptr<GpuStream> take_stream();
  // Blocks the host until all work in our streams has finished.
  void drain();

  // The stream that hvd_gpu_get_stream returns to programs. From its first use on, it waits for
  // everything that we launch. It is created only then, so that it does not otherwise serialize our
  // other streams.
  cuda::Stream public_stream();
  cuda::Stream public_stream_if_used() const { return public_handle_; }

  bool is_capturing(cuda::Stream stream) const;
  // Lets this thread query events while another captures a CUDA graph. Otherwise a query would
  // invalidate the capture.
  void ignore_captures() const;
  GpuEvent record(cuda::Stream stream);
  void make_wait(cuda::Stream stream, const GpuEvent& event) const;
  // Makes `stream` wait for the work that is now in any stream. With an old driver, this blocks the
  // host instead.
  void await_all_streams(cuda::Stream stream);
  bool has_reached(const GpuEvent& event) const;
  // Blocks the host.
  void await(const GpuEvent& event) const;

  void set_allocator(std::shared_ptr<const GpuAllocator> allocator);
  std::shared_ptr<const GpuAllocator> allocator();
  // Uses the driver, in the order of `stream`. Without memory pools, freeing blocks the host.
  std::byte* allocate(std::size_t bytes, cuda::Stream stream) const;
  void free(std::byte* memory, cuda::Stream stream);
  void copy(std::byte* to, const std::byte* from, std::size_t bytes, cuda::Stream stream) const;

  // Returns why the kernels cannot be loaded, or nothing. The first call may take seconds to
  // compile them.
  const std::string& load_kernels();
  cuda::Function function_of(Kernel kernel) const {
    return kernel == Kernel::kPack ? pack_ : adasum_;
  }

 private:
  GpuEvent take_event();
  std::vector<GpuEvent> record_on_own_streams();

  const cuda::Api api_;
  const int index_;
  cuda::Device device_ = 0;
  std::string bus_id_;
  bool has_memory_pools_ = false;
  cuda::Context context_ = nullptr;

  std::once_flag kernels_loaded_;
  std::string kernel_refusal_;
  cuda::Function pack_ = nullptr;
  cuda::Function adasum_ = nullptr;

  std::once_flag public_stream_made_;
  std::atomic<cuda::Stream> public_handle_ = nullptr;

  std::mutex mutex_;  // Guards the members below.
  std::shared_ptr<const GpuAllocator> allocator_;
  std::vector<cuda::Event> spare_events_;
  std::vector<std::unique_ptr<GpuStream>> streams_;
  std::vector<GpuStream*> spare_streams_;
};

inline cuda::Address address_of(const std::byte* memory) {
  return reinterpret_cast<cuda::Address>(memory);
}

}  // namespace hvd
