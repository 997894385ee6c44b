// `horovodrun --status`: asks this user's launchers on this machine.
#pragma once

#include <string>
#include <vector>

#include "launcher/plan/options.h"

namespace hvd::launcher {

struct StatusAnswer {
  std::string text;
  std::vector<std::string> troubles;  // That there is no job, or that one does not answer.
};

StatusAnswer ask_for_status(const StatusOptions& options);

}  // namespace hvd::launcher
