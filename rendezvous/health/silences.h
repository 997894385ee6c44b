// Keeps track of who has not answered, and for how long. It has no clock and does no I/O.
//
// The watcher asks, and asks again only after an answer. So nothing piles up in the socket of a
// process that is stopped, whichever end that is.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <vector>

#include "common/deadline.h"

namespace hvd {

// Half of the second by which the news of a silence may be late.
inline constexpr std::chrono::milliseconds kHeartbeatPeriod{500};

class Silences {
 public:
  using Id = std::uint64_t;

  void watch(Id id, Clock::duration limit) { watched_[id] = {.limit = limit}; }
  void forget(Id id) { watched_.erase(id); }
  void hear(Id id);

  bool empty() const { return watched_.empty(); }
  // If nobody answers, then nobody is kept waiting either: the job has been suspended.
  bool has_answers() const;

  // Adds `elapsed` to the silence of those who owe an answer. Returns the others, who now do.
  std::vector<Id> advance(Clock::duration elapsed);

  Clock::duration silence_of(Id id) const;
  std::vector<Id> expired() const;
  // Halfway to its limit. Whatever else goes wrong with it now is a result of that silence.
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
