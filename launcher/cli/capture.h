// Runs a short program, and captures its output.
#pragma once

#include <string>
#include <vector>

#include "launcher/system/exit_status.h"

namespace hvd::launcher {

struct Captured {
  ExitStatus status;
  std::string output;  // Both stdout and stderr.
};

// Throws a StartError if the program is missing.
Captured capture(const std::vector<std::string>& command);

}  // namespace hvd::launcher
