#include "streams.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

namespace simgpu {
namespace {

constexpr int kInvalidContext = 201;
constexpr int kMaxDelayMicroseconds = 600;

struct Streams {
  std::map<void*, std::unique_ptr<Stream>> all;  // Kept, so that a stale handle is recognised.
  std::map<int, Stream*> defaults;
  std::map<int, Stream*> followers;  // For mark_device.
  std::vector<Stream*> busy;
  Clock host;
  bool is_running = false;
};
Streams& streams() { return lasting<Streams>(); }

// This type has no destructor, since exit handlers still use the stack.
struct ContextStack {
  std::array<int, 64> devices;
  std::size_t depth;
};
thread_local ContextStack context_stack;

// Runs one step, if any is ready. Otherwise, lowers `wake` to the time when the next one is due.
bool run_one_step(Time& wake) {
  std::vector<Stream*>& busy = streams().busy;
  std::shuffle(busy.begin(), busy.end(), world().random);
  for (Stream* stream : busy) {
    const Stream::Queued& next = stream->queue.front();
    if (next.due > now()) {
      wake = std::min(wake, next.due);
    } else if (next.step()) {
      stream->queue.pop_front();
      ++stream->finished;
      if (stream->queue.empty()) std::erase(busy, stream);
      return true;
    }
  }
  return false;
}

[[noreturn]] void run_streams() {
  for (;;) {
    const std::lock_guard lock(world().mutex);
    Time wake = now() + std::chrono::milliseconds(100);  // For the watchdog.
    if (run_one_step(wake)) {
      world().changed.notify_all();
    } else if (streams().busy.empty()) {
      world().changed.wait(world().mutex);
    } else {
      world().changed.wait_until(world().mutex, wake);
    }
  }
}

void count_step(Stream& stream) {
  stream.clock.join(streams().host);
  stream.clock.raise(stream.id, stream.clock.at(stream.id) + 1);
}

}  // namespace

void Clock::raise(std::size_t stream, std::uint64_t steps) {
  if (stream >= steps_.size()) steps_.resize(stream + 1);
  steps_[stream] = std::max(steps_[stream], steps);
}

void Clock::join(const Clock& other) {
  for (std::size_t stream = other.steps_.size(); stream-- > 0;) raise(stream, other.steps_[stream]);
}

void check_device(int device) {
  require(device >= 0 && device < std::min<std::int64_t>(option("devices"), kMaxDevices),
          "there is no device ", device);
}

int current_device() {
  if (context_stack.depth == 0)
    throw Refusal{"this thread has no current context", kInvalidContext};
  return context_stack.devices[context_stack.depth - 1];
}

void push_device(int device) {
  require(context_stack.depth < context_stack.devices.size(), "contexts are pushed but not popped");
  context_stack.devices[context_stack.depth++] = device;
}

int pop_device() {
  const int device = current_device();
  --context_stack.depth;
  return device;
}

bool has_context() { return context_stack.depth > 0; }

void set_device(int device) {
  if (has_context()) pop_device();
  push_device(device);
}

Stream& create_stream(int device, bool is_library) {
  check_device(device);
  auto owner = std::make_unique<Stream>();
  Stream& stream = *owner;
  stream.id = streams().all.size();
  stream.device = device;
  stream.is_library = is_library;
  stream.name = text(is_library ? "library" : "user", " stream ", stream.id, " of device ", device);
  streams().all[&stream] = std::move(owner);
  return stream;
}

Stream& find_any_stream(void* handle, int device) {
  constexpr std::uintptr_t kLegacyStream = 1;  // The default stream's other name.
  if (reinterpret_cast<std::uintptr_t>(handle) <= kLegacyStream) {
    Stream*& stream = streams().defaults[device];
    if (stream == nullptr) {
      stream = &create_stream(device, false);
      stream->name = text("the default stream of device ", device);
    }
    return *stream;
  }
  const auto found = streams().all.find(handle);
  require(found != streams().all.end(), handle, " is not a stream");
  require(!found->second->is_destroyed, found->second->name, " has been destroyed");
  return *found->second;
}

Stream& find_stream(void* handle, int device) {
  Stream& stream = find_any_stream(handle, device);
  require(stream.device == device, stream.name, " is used for device ", device);
  return stream;
}

const Clock& host_clock() { return streams().host; }

void enqueue(Stream& stream, Step step) {
  if (!std::exchange(streams().is_running, true)) start_thread(run_streams).detach();
  count_step(stream);
  const std::chrono::microseconds delay(world().random() % kMaxDelayMicroseconds);
  stream.queue.push_back({std::move(step), now() + delay});
  if (stream.queue.size() > 1) return;
  streams().busy.push_back(&stream);
  world().changed.notify_all();
}

void enqueue_pause(Stream& stream, std::chrono::nanoseconds length) {
  // When the first step runs, it sets the time at which the second is due.
  enqueue(stream, [&stream, length] {
    stream.queue[1].due = now() + length;
    return true;
  });
  enqueue(stream, [] { return true; });
}

void enqueue_empty_step(Stream& stream) {
  if (!stream.queue.empty()) return enqueue(stream, [] { return true; });
  count_step(stream);
  ++stream.finished;
}

void make_wait(Stream& stream, const Mark& mark) {
  stream.clock.join(mark.clock);
  enqueue(stream, [mark] { return mark.is_reached(); });
}

Mark mark_device(int device) {
  Stream*& follower = streams().followers[device];
  if (follower == nullptr) follower = &create_stream(device, false);
  for (const auto& [handle, stream] : streams().all) {
    if (stream->device == device && stream.get() != follower) make_wait(*follower, mark(*stream));
  }
  return mark(*follower);
}

bool query(const Mark& mark) {
  if (!mark.is_reached()) return false;
  streams().host.join(mark.clock);
  return true;
}

void synchronize(const Mark& mark) {
  wait_until([&] { return query(mark); });
}

void synchronize_device(int device) {
  ++counter("device_syncs");
  std::vector<Mark> marks;
  for (const auto& [handle, stream] : streams().all) {
    if (stream->device == device) marks.push_back(mark(*stream));
  }
  for (const Mark& end : marks) synchronize(end);
}

}  // namespace simgpu
