// Handles the signals that the launcher receives: it forwards them, suspends the job, or ends it.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include "launcher/job/watchdog.h"
#include "launcher/system/event_loop.h"
#include "launcher/system/signals.h"

namespace hvd::launcher {

// Merges the copies of one signal that a scheduler sends to the launcher and to each host.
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
  // When the delay of the latest signal ends, whether or not it was flushed.
  Clock::time_point delay_end() const { return delay_end_; }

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
  Clock::time_point delay_end_;
  std::function<void(int)> deliver_;
  std::map<int, Round> rounds_;  // The latest of each signal.
};

class JobSignals {
 public:
  // `on_interrupt` is called for the signals that end the job, and `on_warning` for the others.
  JobSignals(EventLoop& loop, bool is_scheduled, const WorkerTable& worker_table,
             AgentConnections& agents, Watchdog& watchdog,
             std::function<void(int signal)> on_interrupt, Task on_warning);

  // Reports that an agent has received this signal from another sender.
  void add_copy(int signal, int host) { merger_.add(signal, host); }
  // Acts now on the signals that are being delayed.
  void flush() { merger_.flush(); }
  // Signals the worker's process group, once a scheduler's own copy has had the time to arrive. A
  // second signal could interrupt a handler that is saving.
  void end_rank(const action::EndRank& end);

 private:
  void on_signal(int signal);
  void act_on(int signal);
  void send_ends();
  void suspend();
  void signal_ranks(int signal, bool to_group);

  const WorkerTable* worker_table_;
  AgentConnections* connections_;
  Watchdog* watchdog_;
  std::function<void(int)> on_interrupt_;
  Task on_warning_;
  SignalMerger merger_;
  SignalWatch watch_;
  std::vector<action::EndRank> unsent_ends_;
  Timer end_timer_;
};

}  // namespace hvd::launcher
