// Asks the discovery script for the hosts every second, and finds the route to each.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "launcher/remote/route.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// The script and the name service may both hang, so they have a thread that nobody waits for.
class Discovery {
 public:
  // They run from the loop, and only when there is something new to say.
  struct Handlers {
    // With the routes to those that were not in the last list.
    std::function<void(const std::vector<Host>& hosts, const std::vector<Route>& routes)> on_hosts;
    std::function<void(const std::string& error, bool is_first_call)> on_failure;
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
