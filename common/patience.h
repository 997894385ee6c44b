// Limits a slow wait: it has a deadline, and a callback that can interrupt it.
#pragma once

#include <chrono>
#include <functional>

#include "common/awake_clock.h"
#include "common/deadline.h"

namespace hvd {

// Time in which the process is suspended does not count. Each waiting thread needs its own copy.
struct Patience {
  // Short enough that Ctrl-C feels immediate. The awaited event itself ends a wait at once.
  static constexpr std::chrono::milliseconds kCheckPeriod{100};

  mutable Deadline deadline = Deadline::never();
  // Optional. Called on the waiting thread once per period; it throws to end the wait.
  std::function<void()> check;
  mutable AwakeClock clock;

  Clock::duration next_nap() const {
    return std::min<Clock::duration>(kCheckPeriod, deadline.remaining());
  }

  // Call after each sleep. Runs the interrupt check, and returns whether time remains.
  bool endures() const {
    if (check) check();
    deadline.postpone(clock.lap().asleep);
    return !deadline.has_passed();
  }
};

}  // namespace hvd
