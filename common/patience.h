// How long a slow wait may last, and who may cut it short.
#pragma once

#include <chrono>
#include <functional>

#include "common/awake_clock.h"
#include "common/deadline.h"

namespace hvd {

// A suspension of the process does not use it up. Each waiting thread needs a copy of its own.
struct Patience {
  // Short enough that Ctrl-C feels immediate. It delays nothing else: events end a wait at once.
  static constexpr std::chrono::milliseconds kCheckPeriod{100};

  mutable Deadline deadline = Deadline::never();
  // Optional. Called on the waiting thread once per period; it throws to end the wait.
  std::function<void()> check;
  mutable AwakeClock clock;

  Clock::duration next_nap() const {
    return std::min<Clock::duration>(kCheckPeriod, deadline.remaining());
  }

  // For use after a nap: runs the check, and says whether time remains.
  bool endures() const {
    if (check) check();
    deadline.postpone(clock.lap().asleep);
    return !deadline.has_passed();
  }
};

}  // namespace hvd
