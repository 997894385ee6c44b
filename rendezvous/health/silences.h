// Detects silence at both ends of a ping: the pinger tracks who has not answered, and the pinged
// end times out when the pings stop.
//
// A peer is pinged again only after it has answered. So pings never pile up in the socket of a
// process that is stopped.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <vector>

#include "common/deadline.h"

namespace hvd {

// A silence is reported up to two periods late.
inline constexpr std::chrono::milliseconds kHeartbeatPeriod{500};

class Silences {
 public:
  using Id = std::uint64_t;

  void watch(Id id, Clock::duration limit) { watched_[id] = {.limit = limit}; }
  void forget(Id id) { watched_.erase(id); }
  void hear(Id id);

  bool empty() const { return watched_.empty(); }
  // Whether any peer has answered its last ping. If none has, the whole job is probably suspended.
  bool has_answers() const;

  // Adds `elapsed` to the silence of each peer that owes an answer. Returns the others, to be
  // pinged.
  std::vector<Id> advance(Clock::duration elapsed);

  Clock::duration silence_of(Id id) const;
  std::vector<Id> expired() const;
  // Whether it has been silent for half its limit. A failure that follows is then due to the
  // silence.
  bool is_overdue(Id id) const;

 private:
  struct Entry {
    Clock::duration limit{};
    Clock::duration silence{};
    bool owes_answer = false;
  };

  std::map<Id, Entry> watched_;
};

}  // namespace hvd
