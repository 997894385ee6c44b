// The simulated CUDA runtime's streams and events.
#include <memory>
#include <utility>

#include "runtime.h"

namespace simgpu::runtime {
namespace {

constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kHighestPriority = -5;

struct Event {
  int device = 0;
  bool is_timed = false;
  Mark mark;
  std::shared_ptr<Time> time;  // Set when the stream reaches a timed event.
};

using Events = std::map<void*, std::unique_ptr<Event>>;
using Priorities = std::map<const Stream*, int>;

Event& find_event(void* handle) {
  const auto found = lasting<Events>().find(handle);
  require(found != lasting<Events>().end(), handle, " is not an event, or has been destroyed");
  return *found->second;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the runtime's own names.
extern "C" {

SIMGPU_API Error cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  if (least != nullptr) *least = 0;
  if (greatest != nullptr) *greatest = kHighestPriority;
  return kSuccess;
}

SIMGPU_API Error cudaStreamCreateWithPriority(void** stream, unsigned flags, int priority) {
  return call(__func__, [&] {
    require(flags == kStreamNonBlocking, "a stream that blocks the default one is not simulated");
    Stream& made = create_stream(use_device(), false);
    lasting<Priorities>()[&made] = priority;
    *stream = &made;
  });
}

SIMGPU_API Error cudaStreamCreateWithFlags(void** stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

SIMGPU_API Error cudaStreamGetPriority(void* stream, int* priority) {
  return call(__func__, [&] { *priority = lasting<Priorities>()[&stream_of(stream)]; });
}

SIMGPU_API Error cudaStreamDestroy(void* stream) {
  return call(__func__, [&] { stream_of(stream).is_destroyed = true; });
}

SIMGPU_API Error cudaStreamQuery(void* stream) {
  return call(__func__, [&](Error& error) {
    if (!query(mark(stream_of(stream)))) error = kNotReady;
  });
}

SIMGPU_API Error cudaStreamSynchronize(void* stream) {
  return call(__func__, [&] { synchronize(mark(stream_of(stream))); });
}

SIMGPU_API Error cudaStreamWaitEvent(void* stream, void* event, unsigned /*flags*/) {
  return call(__func__, [&] {
    if (option("ignore_user_waits") == 0) make_wait(stream_of(stream), find_event(event).mark);
  });
}

// CUDA graphs are not simulated, so no stream is ever being captured.
SIMGPU_API Error cudaStreamBeginCapture(void* /*stream*/, int /*mode*/) {
  return call(__func__, [](Error& error) { error = kNotSupported; });
}

SIMGPU_API Error cudaStreamIsCapturing(void* stream, int* status) {
  return call(__func__, [&] {
    stream_of(stream);
    *status = 0;
  });
}

// The further parameters only describe a capture.
SIMGPU_API Error cudaStreamGetCaptureInfo(void* stream, int* status) {
  return cudaStreamIsCapturing(stream, status);
}

SIMGPU_API Error cudaThreadExchangeStreamCaptureMode(int* mode) {
  thread_local int current_mode = 0;
  std::swap(*mode, current_mode);
  return kSuccess;
}

SIMGPU_API Error cudaEventCreateWithFlags(void** event, unsigned flags) {
  return call(__func__, [&] {
    auto made = std::make_unique<Event>(
        Event{.device = use_device(), .is_timed = (flags & kEventDisableTiming) == 0});
    *event = made.get();
    lasting<Events>()[*event] = std::move(made);
  });
}

SIMGPU_API Error cudaEventCreate(void** event) { return cudaEventCreateWithFlags(event, 0); }

SIMGPU_API Error cudaEventDestroy(void* event) {
  return call(__func__, [&] { lasting<Events>().erase(&find_event(event)); });
}

SIMGPU_API Error cudaEventRecord(void* handle, void* stream_handle) {
  return call(__func__, [&] {
    Event& event = find_event(handle);
    Stream& stream = stream_of(stream_handle);
    require(event.device == stream.device, "an event of device ", event.device, " is recorded on ",
            stream.name);
    if (event.is_timed) {
      event.time = std::make_shared<Time>();
      enqueue(stream, [time = event.time] {
        *time = now();
        return true;
      });
    }
    event.mark = mark(stream);
  });
}

SIMGPU_API Error cudaEventRecordWithFlags(void* event, void* stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

SIMGPU_API Error cudaEventQuery(void* event) {
  return call(__func__, [&](Error& error) {
    if (!query(find_event(event).mark)) error = kNotReady;
  });
}

SIMGPU_API Error cudaEventSynchronize(void* event) {
  // Wait for a copy of the mark, since the event may be recorded again meanwhile.
  return call(__func__, [&] { synchronize(Mark(find_event(event).mark)); });
}

SIMGPU_API Error cudaEventElapsedTime(float* milliseconds, void* start, void* end) {
  return call(__func__, [&](Error& error) {
    const Event& first = find_event(start);
    const Event& last = find_event(end);
    require(first.time && last.time, "both events must be timed, and have been recorded");
    if (query(first.mark) && query(last.mark)) {
      *milliseconds = std::chrono::duration<float, std::milli>(*last.time - *first.time).count();
    } else {
      error = kNotReady;
    }
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace simgpu::runtime
