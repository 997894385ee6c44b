// What the signals that the launcher gets mean for its job.
#pragma once

#include <functional>

#include "launcher/job/signal_merger.h"
#include "launcher/job/watchdog.h"
#include "launcher/system/signals.h"

namespace hvd::launcher {

class JobSignals {
 public:
  // `on_interrupt` gets those that end the job. The others are passed on, or suspend it.
  JobSignals(EventLoop& loop, bool is_scheduled, const Crew& crew, Fleet& fleet, Watchdog& watchdog,
             std::function<void(int signal)> on_interrupt);

  // An agent has got this signal from somebody else.
  void add_copy(int signal, int host) { merger_.add(signal, host); }
  // Acts now on those that wait for their copies.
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
