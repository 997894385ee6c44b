#include "backends/gpu/gpu.h"

#include <fmt/core.h>

#include <array>
#include <utility>

#include "backends/gpu/gpu_stream.h"
#include "backends/gpu/kernels/elements.h"
#include "backends/gpu/kernels/ptx.h"
#include "common/error.h"

namespace hvd {

CurrentContext::CurrentContext(const cuda::Api& api, cuda::Context context) : api_(&api) {
  api.check(api.push_context(context), "enter a GPU's context");
}

CurrentContext::~CurrentContext() {
  cuda::Context popped = nullptr;
  api_->pop_context(&popped);
}

// The primary context is the one that frameworks and NCCL use too.
Gpu::Gpu(const cuda::Api& api, int index, std::shared_ptr<const GpuAllocator> allocator)
    : api_(api), index_(index), allocator_(std::move(allocator)) {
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
}

Gpu::~Gpu() {
  try {
    drain();
    streams_.clear();
    const CurrentContext current = make_current();
    for (cuda::Event event : spare_events_) api_.destroy_event(event);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its context has failed.
  }
  api_.release_context(device_);
}

std::shared_ptr<GpuStream> Gpu::take_stream() {
  const std::scoped_lock lock(mutex_);
  if (spare_streams_.empty()) {
    spare_streams_.push_back(streams_.emplace_back(std::make_unique<GpuStream>(*this)).get());
  }
  GpuStream* stream = spare_streams_.back();
  spare_streams_.pop_back();
  return {stream, [this](GpuStream* spare) {
            spare->release_scratch();
            const std::scoped_lock returning(mutex_);
            spare_streams_.push_back(spare);
          }};
}

std::vector<GpuEvent> Gpu::record_on_own_streams() {
  std::vector<cuda::Stream> handles;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& stream : streams_) handles.push_back(stream->handle());
  }
  std::vector<GpuEvent> ends;
  ends.reserve(handles.size());
  for (cuda::Stream handle : handles) ends.push_back(record(handle));
  return ends;
}

void Gpu::drain() {
  for (const GpuEvent& end : record_on_own_streams()) await(end);
}

// Set the handle first, so that a launch that the loop below misses sees it.
cuda::Stream Gpu::public_stream() {
  std::call_once(public_stream_made_, [this] {
    {
      const std::scoped_lock lock(mutex_);
      public_handle_ = streams_.emplace_back(std::make_unique<GpuStream>(*this))->handle();
    }
    for (const GpuEvent& end : record_on_own_streams()) make_wait(public_handle_, end);
  });
  return public_handle_;
}

bool Gpu::is_capturing(cuda::Stream stream) const {
  const CurrentContext current = make_current();
  int status = cuda::kNotCapturing;
  api_.check(api_.is_capturing(stream, &status), "use the tensor's stream");
  return status != cuda::kNotCapturing;
}

void Gpu::ignore_captures() const {
  const CurrentContext current = make_current();
  int mode = cuda::kCaptureModeRelaxed;
  api_.check(api_.exchange_capture_mode(&mode), "set a thread's capture mode");
}

// A queued wait remembers the position that the event had then, so the event can be reused.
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

bool Gpu::has_reached(const GpuEvent& event) const {
  const CurrentContext current = make_current();
  const cuda::Result result = api_.query_event(event.get());
  if (result != cuda::kNotReady) api_.check(result, "wait for the GPU");
  return result == cuda::kSuccess;
}

void Gpu::await(const GpuEvent& event) const {
  const CurrentContext current = make_current();
  api_.check(api_.synchronize_event(event.get()), "wait for the GPU");
}

void Gpu::set_allocator(std::shared_ptr<const GpuAllocator> allocator) {
  const std::scoped_lock lock(mutex_);
  allocator_ = std::move(allocator);
}

std::shared_ptr<const GpuAllocator> Gpu::allocator() {
  const std::scoped_lock lock(mutex_);
  return allocator_;
}

std::byte* Gpu::allocate(std::size_t bytes, cuda::Stream stream) const {
  const CurrentContext current = make_current();
  cuda::Address memory = 0;
  const cuda::Result result = has_memory_pools_ ? api_.allocate_async(&memory, bytes, stream)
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

void Gpu::copy(std::byte* to, const std::byte* from, std::size_t bytes, cuda::Stream stream) const {
  if (bytes == 0 || to == from) return;
  const CurrentContext current = make_current();
  api_.check(api_.copy(address_of(to), address_of(from), bytes, stream), "copy on a GPU");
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

}  // namespace hvd
