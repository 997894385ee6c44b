// Runs the discovery script once.
#pragma once

#include <chrono>
#include <mutex>
#include <string>
#include <vector>

#include "launcher/plan/options.h"

namespace hvd::launcher {

class DiscoveryScript {
 public:
  DiscoveryScript(const ElasticOptions& options, std::chrono::seconds time_limit);

  // Blocks. It throws if the script fails, takes too long, or prints anything but hosts.
  std::vector<Host> run();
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

}  // namespace hvd::launcher
