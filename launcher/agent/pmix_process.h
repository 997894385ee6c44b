// Starts the process that runs libpmix's server, and talks to it for the agent.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "common/environment.h"
#include "launcher/agent/protocol.h"
#include "launcher/system/event_loop.h"
#include "net/channel.h"

namespace hvd::launcher {

// Finds libpmix, whose server Open MPI needs in order to start.
// Returns the name to pass to dlopen, or nothing. It does not load the library, which most jobs
// never need.
std::string find_pmix_library(const Environment& environment);

class PmixProcess {
 public:
  // Returns a new name to pass as `directory`. The constructor creates it.
  static std::string choose_directory(const Environment& environment);

  // `on_report` gets the reports that pmix_server.h describes. If the process dies, it gets a Ready
  // with an error.
  PmixProcess(EventLoop& loop, const std::string& library, std::string directory,
              Environment environment, const MpiWorld& world, const HostLayout& host,
              const std::function<void(const Report&)>& on_report);
  PmixProcess(const PmixProcess&) = delete;
  PmixProcess& operator=(const PmixProcess&) = delete;
  // Gives the process a moment to clean up after the ranks, and removes its directory.
  ~PmixProcess();

  void send(const Order& order) { channel_->send(encode(order)); }

 private:
  std::string directory_;
  Descriptor socket_;
  std::unique_ptr<Channel> channel_;
};

}  // namespace hvd::launcher
