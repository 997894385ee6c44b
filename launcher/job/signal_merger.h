// Merges the copies of one signal that a scheduler sends to the launcher and to each host.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// A scheduler may signal the ranks too. Their agent then does not repeat the signal, but only if
// the scheduler's copy arrived before our order. The delay makes sure of that.
class SignalMerger {
 public:
  static constexpr int kLauncher = -1;

  SignalMerger(EventLoop& loop, Clock::duration delay, std::function<void(int signal)> deliver);

  // `witness` is the receiver: kLauncher, or a host. A second signal to the same receiver is a new
  // one.
  void add(int signal, int witness);
  // Delivers the delayed signals now.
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
