// Deadlines and limits for waits.
#pragma once

#include <algorithm>
#include <chrono>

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

}  // namespace hvd
