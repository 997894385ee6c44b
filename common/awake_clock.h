// Measures elapsed time, leaving out any time in which this process was suspended.
#pragma once

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/deadline.h"

namespace hvd {

// No clock stops for SIGSTOP or a frozen cgroup. So the owner reads this clock more than once a
// second, and a longer gap between readings counts as a suspension.
class AwakeClock {
 public:
  static constexpr std::chrono::seconds kLongestLap{1};

  struct Lap {
    Clock::duration awake;
    Clock::duration asleep;
  };

  // The time since the last call, or since construction.
  Lap lap() {
    const Clock::time_point now = Clock::now();
    const Clock::duration passed = now - std::exchange(last_, now);
    const Clock::duration awake = std::min<Clock::duration>(passed, kLongestLap);
    return {awake, passed - awake};
  }

 private:
  Clock::time_point last_ = Clock::now();
};

}  // namespace hvd
