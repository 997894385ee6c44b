// Streams, the thread that runs them late, and what is known to be ordered before what.
#pragma once

#include <vector>

#include "world.h"

namespace simgpu {

// For each stream, how many of its steps are certain to have run before some point.
class Clock {
 public:
  std::uint64_t at(std::size_t stream) const { return stream < steps_.size() ? steps_[stream] : 0; }
  void raise(std::size_t stream, std::uint64_t steps);
  void join(const Clock& other);

 private:
  std::vector<std::uint64_t> steps_;
};

// Returns false while it is blocked, and is then tried again after any change.
using Step = std::function<bool()>;

struct Stream {
  struct Queued {
    Step step;
    Time due;
  };

  std::size_t id = 0;
  int device = 0;
  std::string name;
  bool is_library = false;
  bool is_destroyed = false;
  bool is_held = false;
  Clock clock;  // Of the last step that was queued.
  std::uint64_t finished = 0;
  std::deque<Queued> queue;
};

// The end of all that a stream held at some time. Without a stream, it has always been reached.
struct Mark {
  Stream* stream = nullptr;
  Clock clock;

  bool is_reached() const { return stream == nullptr || stream->finished >= clock.at(stream->id); }
};

inline constexpr int kMaxDevices = 64;
void check_device(int device);
// The device of this thread's current context.
int current_device();
void push_device(int device);
int pop_device();
bool has_context();
// Replaces this thread's current context, as the CUDA runtime does.
void set_device(int device);

Stream& create_stream(int device, bool is_library);
// A null handle is the default stream of `device`. Any other may be of any device.
Stream& find_any_stream(void* handle, int device);
Stream& find_stream(void* handle, int device);

// All that the host has waited for.
const Clock& host_clock();
void enqueue(Stream& stream, Step step);
// Keeps the stream busy for that long, from when it gets there.
void enqueue_pause(Stream& stream, std::chrono::nanoseconds length);
// Queues a step that does nothing. An idle stream passes it at once.
void enqueue_empty_step(Stream& stream);
inline Mark mark(Stream& stream) { return {&stream, stream.clock}; }
// The end of all that any stream of the device holds.
Mark mark_device(int device);
void make_wait(Stream& stream, const Mark& mark);
// Whether the mark has been reached. If so, the host knows it from now on, as after a wait.
bool query(const Mark& mark);
// These let go of the lock while they wait.
void synchronize(const Mark& mark);
void synchronize_device(int device);

}  // namespace simgpu
