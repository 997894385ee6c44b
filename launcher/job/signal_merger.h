// Makes one signal of the copies that a scheduler sends to the launcher and to each host.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// A scheduler may signal the ranks too. Their agent then knows it, and does not repeat the signal,
// provided that the scheduler's copy came first. That is what the delay is for.
class SignalMerger {
 public:
  static constexpr int kLauncher = -1;

  SignalMerger(EventLoop& loop, Clock::duration delay, std::function<void(int signal)> deliver);

  // `witness` is kLauncher, or a host. A second signal to the same witness is no copy.
  void add(int signal, int witness);
  // Delivers now what is being delayed.
  void flush();

 private:
  struct Round {
    explicit Round(EventLoop& loop) : timer(loop) {}

    Timer timer;
    Clock::time_point start;
    std::set<int> witnesses;
    bool is_delayed = false;
  };

  void hurry(int signal);

  EventLoop* loop_;
  Clock::duration delay_;
  std::function<void(int)> deliver_;
  std::map<int, Round> rounds_;  // The latest of each signal.
};

}  // namespace hvd::launcher
