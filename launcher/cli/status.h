// `horovodrun --status`: queries this user's launchers across the cluster, and prints a table or
// JSON.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "launcher/plan/options.h"

namespace hvd::launcher {

struct StatusAnswer {
  std::string text;
  std::vector<std::string> troubles;  // For example, that no job runs, or that one does not answer.
};

StatusAnswer ask_for_status(const StatusOptions& options);

// Passes a new answer to `show` every two seconds, until a signal ends the process.
[[noreturn]] void watch_status(const StatusOptions& options,
                               const std::function<void(const std::string&)>& show);

}  // namespace hvd::launcher
