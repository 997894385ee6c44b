#include "backends/gpu/gpu.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <bit>

#include "backends/gpu/kernels/elements.h"
#include "backends/gpu/kernels/ptx.h"
#include "common/error.h"

namespace hvd {
namespace {

// The driver's pool gives its memory back at every synchronisation, so we keep some ourselves.
constexpr std::size_t kMaxSpareBytes = std::size_t{128} << 20;
constexpr std::size_t kLargestSpare = std::size_t{64} << 20;
constexpr std::size_t kSmallestSpare = std::size_t{64} << 10;

}  // namespace

CurrentContext::CurrentContext(const cuda::Api& api, cuda::Context context) : api_(&api) {
  api.check(api.push_context(context), "enter a GPU's context");
}

CurrentContext::~CurrentContext() {
  cuda::Context popped = nullptr;
  api_->pop_context(&popped);
}

// The primary context is the one that frameworks and NCCL use too.
Gpu::Gpu(const cuda::Api& api, int index) : api_(api), index_(index) {
  int count = 0;
  api_.check(api_.count_devices(&count), "count the GPUs");
  if (index < 0 || index >= count) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("there is no GPU {}: this process sees {}", index, count));
  }
  api_.check(api_.get_device(&device_, index), "open a GPU");
  std::array<char, 32> bus_id{};
  api_.check(api_.get_bus_id(bus_id.data(), bus_id.size(), device_), "read a GPU's bus id");
  bus_id_ = bus_id.data();
  int has_pools = 0;
  api_.get_attribute(&has_pools, cuda::kAttributeMemoryPools, device_);
  has_memory_pools_ = has_pools != 0;
  api_.check(api_.retain_context(&context_, device_), "open a GPU's context");

  const CurrentContext current = make_current();
  int lowest = 0;
  int highest = 0;
  api_.check(api_.get_priority_range(&lowest, &highest), "read a GPU's priorities");
  api_.check(api_.create_stream(&stream_, cuda::kStreamNonBlocking, highest), "make a stream");
}

Gpu::~Gpu() {
  try {
    for (const auto& [size, memory] : spare_memory_) free(memory, stream_);
    drain();
    const CurrentContext current = make_current();
    for (cuda::Event event : spare_events_) api_.destroy_event(event);
    api_.destroy_stream(stream_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its context has failed.
  }
  api_.release_context(device_);
}

bool Gpu::is_capturing(cuda::Stream stream) const {
  const CurrentContext current = make_current();
  int status = cuda::kNotCapturing;
  api_.check(api_.is_capturing(stream, &status), "use the tensor's stream");
  return status != cuda::kNotCapturing;
}

// A wait that is queued keeps the place that the event had then, so the event may be used again.
GpuEvent Gpu::take_event() {
  cuda::Event event = nullptr;
  if (const std::scoped_lock lock(mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  if (event == nullptr) {
    api_.check(api_.create_event(&event, cuda::kEventDisableTiming | cuda::kEventBlockingSync),
               "make an event");
  }
  return {event, [this](cuda::Event spare) {
            const std::scoped_lock lock(mutex_);
            spare_events_.push_back(spare);
          }};
}

GpuEvent Gpu::record(cuda::Stream stream) {
  const CurrentContext current = make_current();
  GpuEvent event = take_event();
  api_.check(api_.record_event(event.get(), stream), "record an event");
  return event;
}

void Gpu::await_all_streams(cuda::Stream stream) {
  const CurrentContext current = make_current();
  if (api_.record_context == nullptr) {
    return api_.check(api_.synchronize_context(), "wait for the GPU");
  }
  const GpuEvent event = take_event();
  api_.check(api_.record_context(context_, event.get()), "record an event for all streams");
  make_wait(stream, event);
}

void Gpu::make_wait(cuda::Stream stream, const GpuEvent& event) const {
  const CurrentContext current = make_current();
  api_.check(api_.wait_for_event(stream, event.get(), 0), "make a stream wait");
}

void Gpu::await(const GpuEvent& event) const {
  const CurrentContext current = make_current();
  api_.check(api_.synchronize_event(event.get()), "wait for the GPU");
}

GpuScratch Gpu::borrow(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::size_t size =
      bytes > kLargestSpare ? bytes : std::bit_ceil(std::max(bytes, kSmallestSpare));
  std::byte* memory = nullptr;
  if (const std::scoped_lock lock(mutex_); const auto spare = spare_memory_.extract(size)) {
    memory = spare.mapped();
    spare_bytes_ -= size;
  }
  return {memory == nullptr ? allocate(size) : memory,
          [this, size](std::byte* used) { give_back(used, size); }};
}

void Gpu::give_back(std::byte* memory, std::size_t size) noexcept {
  try {
    std::unique_lock lock(mutex_);
    if (size <= kLargestSpare && spare_bytes_ + size <= kMaxSpareBytes) {
      spare_memory_.emplace(size, memory);
      spare_bytes_ += size;
      return;
    }
    lock.unlock();
    free(memory, stream_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next call fails too.
  }
}

std::byte* Gpu::allocate(std::size_t bytes) const {
  const CurrentContext current = make_current();
  cuda::Address memory = 0;
  const cuda::Result result = has_memory_pools_ ? api_.allocate_async(&memory, bytes, stream_)
                                                : api_.allocate(&memory, bytes);
  if (result != cuda::kSuccess) {
    api_.check(result, fmt::format("allocate {} bytes on GPU {}", bytes, index_));
  }
  return kernels::at<std::byte>(memory);
}

void Gpu::free(std::byte* memory, cuda::Stream stream) {
  if (!has_memory_pools_) await(record(stream));
  const CurrentContext current = make_current();
  api_.check(has_memory_pools_ ? api_.free_async(address_of(memory), stream)
                               : api_.free(address_of(memory)),
             "free a GPU's memory");
}

void Gpu::copy(std::byte* to, const std::byte* from, std::size_t bytes) const {
  copy(to, from, bytes, stream_);
}

void Gpu::copy(std::byte* to, const std::byte* from, std::size_t bytes, cuda::Stream stream) const {
  if (bytes == 0 || to == from) return;
  const CurrentContext current = make_current();
  api_.check(api_.copy(address_of(to), address_of(from), bytes, stream), "copy on a GPU");
}

void Gpu::upload(std::byte* to, const std::byte* from, std::size_t bytes) const {
  if (bytes == 0) return;
  const CurrentContext current = make_current();
  api_.check(api_.upload(address_of(to), from, bytes, stream_), "copy to a GPU");
}

void Gpu::download(std::byte* to, const std::byte* from, std::size_t bytes) const {
  if (bytes == 0) return;
  const CurrentContext current = make_current();
  api_.check(api_.download(to, address_of(from), bytes, stream_), "copy from a GPU");
}

const std::string& Gpu::load_kernels() {
  std::call_once(kernels_loaded_, [this] {
    try {
      if (*kernels::ptx() == '\0') throw Error(ErrorKind::kSystem, "it was built without clang");
      const CurrentContext current = make_current();
      cuda::Module module = nullptr;
      api_.check(api_.load_module(&module, kernels::ptx()), "load them");
      api_.check(api_.get_function(&pack_, module, "hvd_pack"), "find hvd_pack");
      api_.check(api_.get_function(&adasum_, module, "hvd_adasum"), "find hvd_adasum");
    } catch (const Error& error) {
      kernel_refusal_ = error.what();
    }
  });
  return kernel_refusal_;
}

void Gpu::launch(Kernel kernel, std::uint32_t blocks, void* arguments) const {
  const CurrentContext current = make_current();
  api_.check(api_.launch(kernel == Kernel::kPack ? pack_ : adasum_, blocks, 1, 1,
                         kernels::kBlockThreads, 1, 1, 0, stream_, &arguments, nullptr),
             "launch a kernel");
}

}  // namespace hvd
