// Simulated streams, the thread that runs their work after a delay, and happens-before tracking.
#pragma once

#include <vector>

#include "world.h"

namespace simgpu {

// A vector clock: for each stream, how many of its steps are certain to have run before some point.
class Clock {
 public:
  std::uint64_t at(std::size_t stream) const { return stream < steps_.size() ? steps_[stream] : 0; }
  void raise(std::size_t stream, std::uint64_t steps);
  void join(const Clock& other);

 private:
  std::vector<std::uint64_t> steps_;
};

// A step returns false while it is blocked, and is then retried after any change of state.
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

// The end of the work that was queued on a stream at some time. A mark without a stream counts as
// reached.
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

// Returns the clock of all work that the host has waited for.
const Clock& host_clock();
void enqueue(Stream& stream, Step step);
// Keeps the stream busy for `length`, starting when the stream reaches this step.
void enqueue_pause(Stream& stream, std::chrono::nanoseconds length);
// Queues a step that does nothing. An idle stream passes it at once.
void enqueue_empty_step(Stream& stream);
inline Mark mark(Stream& stream) { return {&stream, stream.clock}; }
// Returns a mark after all work that is queued on any stream of the device.
Mark mark_device(int device);
void make_wait(Stream& stream, const Mark& mark);
// Returns whether the mark has been reached. If so, the query counts as host synchronization.
bool query(const Mark& mark);
// These release the lock while they wait.
void synchronize(const Mark& mark);
void synchronize_device(int device);

}  // namespace simgpu
