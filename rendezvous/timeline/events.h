// What a rank records for the timeline, and the buffer in which that waits to be sent.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "common/deadline.h"

namespace hvd {

// A time on the steady clock of some host, in microseconds.
std::uint64_t to_timestamp(Clock::time_point time);

struct TimelineEvent {
  enum class Kind : std::uint8_t {
    kBegin,  // Of a negotiation.
    kEnd,
    kTick,
    kTransfer,
    kCycle,
    kLast = kCycle,
  };

  Kind kind = Kind::kCycle;
  std::uint64_t time = 0;
  std::string row;
  std::string name;
  // The rest is for a transfer. `means` names its inner span, if it has one.
  std::uint64_t duration = 0;
  std::string means;
  std::string type;
  std::string shape;
};

// Throws an Error of kind kProtocol.
std::vector<TimelineEvent> decode_events(std::string_view encoded);

struct TimelineBatch {
  int rank = 0;
  std::string events;              // Encoded.
  std::uint64_t clock_offset = 0;  // Adding it, modulo 2^64, gives the times on the writer's clock.
  std::uint64_t dropped_count = 0;  // Of the events that followed these, and found no room.

  bool empty() const { return events.empty() && dropped_count == 0; }
};

// Any thread may call it.
class TimelineBuffer {
 public:
  bool is_on() const { return is_on_.load(std::memory_order_relaxed); }
  bool marks_cycles() const { return marks_cycles_.load(std::memory_order_relaxed); }
  void set_recording(bool is_on, bool marks_cycles);

  void add(const TimelineEvent& event);
  // Empties the buffer. The larger the job, the less it holds, since one host gets all batches.
  TimelineBatch take(int rank, int job_size);

 private:
  static constexpr std::size_t kMostBytes = std::size_t{4} << 20;

  std::atomic<bool> is_on_ = false;
  std::atomic<bool> marks_cycles_ = false;

  std::mutex mutex_;
  TimelineBatch batch_;
  std::size_t capacity_ = kMostBytes;
};

}  // namespace hvd
