#include "runtime/gpu/batch_trigger.h"

#include <functional>
#include <string>

namespace hvd {
namespace {

// An operation that no other follows within this time has ended a burst.
constexpr std::chrono::milliseconds kLongestGap{1};
// This bounds the memory if names never repeat.
constexpr std::size_t kMostBurstEnds = 4096;

}  // namespace

bool BatchTrigger::note_submitted(const Operation& operation, Clock::time_point now) {
  learn(now - last_time_ > kLongestGap);
  // Unnamed operations of one shape differ only in their place.
  const std::size_t place = operation.description.name.empty() ? ++unnamed_count_ : 0;
  last_key_ = std::hash<std::string>()(operation.encoded) + place;
  last_time_ = now;
  for (const Buffers& buffers : operation.buffers) gathered_bytes_ += buffers.bytes;
  return gathered_bytes_ >= kWorthALaunch || burst_ends_.contains(*last_key_);
}

void BatchTrigger::note_awaited() {
  learn(true);
  unnamed_count_ = 0;
}

void BatchTrigger::learn(bool has_burst_ended) {
  if (!last_key_) return;
  if (!has_burst_ended) {
    burst_ends_.erase(*last_key_);
  } else {
    if (burst_ends_.size() == kMostBurstEnds) burst_ends_.clear();
    burst_ends_.insert(*last_key_);
  }
  last_key_.reset();
}

}  // namespace hvd
