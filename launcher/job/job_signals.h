// Handles the signals that the launcher receives: it forwards them, suspends the job, or ends it.
#pragma once

#include <functional>
#include <map>
#include <set>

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

class JobSignals {
 public:
  // `on_interrupt` is called for the signals that end the job.
  JobSignals(EventLoop& loop, bool is_scheduled, const WorkerTable& worker_table,
             AgentConnections& agents, Watchdog& watchdog,
             std::function<void(int signal)> on_interrupt);

  // Reports that an agent has received this signal from another sender.
  void add_copy(int signal, int host) { merger_.add(signal, host); }
  // Acts now on the signals that are being delayed.
  void flush() { merger_.flush(); }

 private:
  void on_signal(int signal);
  void act_on(int signal);
  void suspend();
  void signal_ranks(int signal, bool to_group);

  const WorkerTable* worker_table_;
  AgentConnections* connections_;
  Watchdog* watchdog_;
  std::function<void(int)> on_interrupt_;
  SignalMerger merger_;
  SignalWatch watch_;
};

}  // namespace hvd::launcher
