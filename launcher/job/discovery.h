// Runs the host discovery script of an elastic job, and plans how to reach each host that it lists.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "launcher/plan/hostfile.h"
#include "launcher/plan/options.h"
#include "launcher/remote/route.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// Runs the discovery script once.
class DiscoveryScript {
 public:
  DiscoveryScript(const ElasticOptions& options, std::chrono::seconds time_limit);

  // Blocks. It throws if the script fails, takes too long, or prints anything but hosts.
  Hostfile run();
  // Kills the script, and keeps it from running again. Any thread may call it.
  void cancel();

 private:
  std::string capture_output();

  const std::string command_;
  const int default_slots_;
  const std::chrono::seconds time_limit_;

  std::mutex mutex_;
  pid_t running_ = 0;  // Not yet reaped, so the pid cannot have been reused.
  bool is_cancelled_ = false;
};

// Runs the script every second. The script and DNS may both hang, so they run on a detached thread.
class Discovery {
 public:
  // The handlers run from the loop, and only when the result has changed.
  struct Handlers {
    // `routes` has the hosts that were not in the previous list.
    std::function<void(const std::vector<Host>& hosts, const std::vector<Route>& routes)> on_hosts;
    std::function<void(const std::string& error, bool is_first_call)> on_failure;
    std::function<void(const std::string& text)> on_warning;
  };

  Discovery(EventLoop& loop, const Options& options, std::chrono::seconds time_limit,
            Handlers handlers);
  Discovery(const Discovery&) = delete;
  Discovery& operator=(const Discovery&) = delete;
  ~Discovery();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd::launcher
