// Runs a short program, and keeps what it prints.
#pragma once

#include <string>
#include <vector>

#include "launcher/system/exit_status.h"

namespace hvd::launcher {

struct Captured {
  ExitStatus status;
  std::string output;  // Both streams.
};

// Throws a StartError if the program is missing.
Captured capture(const std::vector<std::string>& command);

}  // namespace hvd::launcher
