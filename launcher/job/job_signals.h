// Handles the signals that the launcher receives: it forwards them, suspends the job, or ends it.
#pragma once

#include <functional>

#include "launcher/job/signal_merger.h"
#include "launcher/job/watchdog.h"
#include "launcher/system/signals.h"

namespace hvd::launcher {

class JobSignals {
 public:
  // `on_interrupt` is called for the signals that end the job.
  JobSignals(EventLoop& loop, bool is_scheduled, const Crew& crew, Fleet& fleet, Watchdog& watchdog,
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

  const Crew* crew_;
  Fleet* fleet_;
  Watchdog* watchdog_;
  std::function<void(int)> on_interrupt_;
  SignalMerger merger_;
  SignalWatch watch_;
};

}  // namespace hvd::launcher
