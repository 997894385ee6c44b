// Deadlines and limits for waits.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <utility>

namespace hvd {

using Clock = std::chrono::steady_clock;

class Deadline {
 public:
  static Deadline never() { return Deadline(Clock::time_point::max()); }
  static Deadline after(Clock::duration delay) { return Deadline(Clock::now() + delay); }

  bool is_never() const { return time_ == Clock::time_point::max(); }
  bool has_passed() const { return !is_never() && Clock::now() >= time_; }
  Clock::time_point time() const { return time_; }
  Clock::duration remaining() const { return std::max(time_ - Clock::now(), Clock::duration{}); }
  void postpone(Clock::duration delay) {
    if (!is_never()) time_ += delay;
  }

 private:
  explicit Deadline(Clock::time_point time) : time_(time) {}

  Clock::time_point time_;
};

// Measures elapsed time, leaving out any time in which this process was suspended.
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

// Limits a slow wait: it has a deadline, and a callback that can interrupt it.
// Time in which the process is suspended does not count. Each waiting thread needs its own copy.
struct WaitLimit {
  // Short enough that Ctrl-C feels immediate. The awaited event itself ends a wait at once.
  static constexpr std::chrono::milliseconds kCheckPeriod{100};

  mutable Deadline deadline = Deadline::never();
  // Optional. Called on the waiting thread once per period; it throws to end the wait.
  std::function<void()> check;
  mutable AwakeClock clock;

  Clock::duration next_sleep() const {
    return std::min<Clock::duration>(kCheckPeriod, deadline.remaining());
  }

  // Call after each sleep. Runs the interrupt check, and returns whether time remains.
  bool has_time_left() const {
    if (check) check();
    deadline.postpone(clock.lap().asleep);
    return !deadline.has_passed();
  }
};

}  // namespace hvd
