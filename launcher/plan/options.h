// What the user asked for, wherever it was said.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/hosts.h"

namespace hvd::launcher {

enum class Mode : std::uint8_t { kRun, kHelp, kVersion, kCheckBuild };

struct Options {
  Mode mode = Mode::kRun;
  int process_count = 0;
  std::vector<Host> hosts;  // Empty: this host, with a slot for every process.
  bool verbose = false;
  bool timestamps = false;

  Environment::Variables exported;  // Set by options, for the ranks.
  Environment::Variables assigned;  // NAME=value words before the command.
  std::vector<std::string> command;

  std::vector<std::string> warnings;
};

}  // namespace hvd::launcher
