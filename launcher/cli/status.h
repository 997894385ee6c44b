// `horovodrun --status`: queries this user's launchers on this machine, and prints a table or JSON.
#pragma once

#include <string>
#include <vector>

#include "launcher/plan/options.h"

namespace hvd::launcher {

struct StatusAnswer {
  std::string text;
  std::vector<std::string> troubles;  // For example, that no job runs, or that one does not answer.
};

StatusAnswer ask_for_status(const StatusOptions& options);

}  // namespace hvd::launcher
