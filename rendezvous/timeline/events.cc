#include "rendezvous/timeline/events.h"

#include <algorithm>
#include <utility>

#include "common/wire.h"

namespace hvd {

static auto fields_of(TimelineEvent& it) {
  return std::tie(it.kind, it.time, it.row, it.name, it.duration, it.means, it.type, it.shape);
}

std::uint64_t to_timestamp(Clock::time_point time) {
  return std::chrono::floor<std::chrono::microseconds>(time.time_since_epoch()).count();
}

std::vector<TimelineEvent> decode_events(std::string_view encoded) {
  std::vector<TimelineEvent> events;
  for (WireReader reader(encoded); !reader.at_end();) {
    events.push_back(decode_record<TimelineEvent>(reader.text()));
  }
  return events;
}

void TimelineBuffer::set_recording(bool is_on, bool marks_cycles) {
  marks_cycles_ = marks_cycles;
  is_on_ = is_on;
}

void TimelineBuffer::add(const TimelineEvent& event) {
  const std::string encoded = encode_record(event);
  const std::scoped_lock lock(mutex_);
  if (batch_.events.size() < capacity_) {
    WireWriter(batch_.events).text(encoded);
  } else {
    ++batch_.dropped_count;
  }
}

TimelineBatch TimelineBuffer::take(int rank, int job_size) {
  constexpr std::size_t kBytesOfAllRanks = std::size_t{256} << 20;
  constexpr std::size_t kLeastBytes = std::size_t{64} << 10;
  const std::scoped_lock lock(mutex_);
  capacity_ = std::clamp(kBytesOfAllRanks / std::max(job_size, 1), kLeastBytes, kMostBytes);
  batch_.rank = rank;
  return std::exchange(batch_, {});
}

}  // namespace hvd
