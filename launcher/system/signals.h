// Signals as events on the loop, so that no code runs in a signal handler.
#pragma once

#include <functional>
#include <vector>

#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// Blocks `signals` in this thread for good: a late one must not change how the process ends. Other
// threads must block them too, as those from start_thread() do.
class SignalWatch {
 public:
  SignalWatch(EventLoop& loop, const std::vector<int>& signals, std::function<void(int)> handler);

 private:
  void deliver_pending();

  Watch watch_;
  std::function<void(int)> handler_;
};

void block_signals(const std::vector<int>& signals);
// Waits for one of `signals`, which must be blocked. It may also return -1 for no reason.
int await_signal(const std::vector<int>& signals);

bool is_ignored(int signal);
void ignore_signal(int signal);
void restore_default_action(int signal);

// Stops the process, as an unhandled SIGTSTP would. Returns when the process is continued.
void suspend_this_process();

}  // namespace hvd::launcher
