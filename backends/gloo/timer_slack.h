// Sets how late the calling thread's timeouts may fire, for the lifetime of this object.
#pragma once

#include <sys/prctl.h>

#include <chrono>

namespace hvd {

// Threads that start meanwhile inherit the slack.
class TimerSlack {
 public:
  explicit TimerSlack(std::chrono::nanoseconds slack) { ::prctl(PR_SET_TIMERSLACK, slack.count()); }
  TimerSlack(const TimerSlack&) = delete;
  TimerSlack& operator=(const TimerSlack&) = delete;
  ~TimerSlack() { ::prctl(PR_SET_TIMERSLACK, static_cast<long>(previous_)); }

 private:
  int previous_ = ::prctl(PR_GET_TIMERSLACK);
};

}  // namespace hvd
