// The command line and environment of mpirun or jsrun.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

struct Invocation {
  std::vector<std::string> arguments;  // Starting with the program.
  Environment environment;

  void add(const std::vector<std::string>& words) {
    arguments.insert(arguments.end(), words.begin(), words.end());
  }
};

// The user's environment, without the variables that would make a rank join an outer job.
Environment foreign_environment(const Options& options, const Environment& inherited);

// Splits and expands the value of `option` as a shell would, but runs no command.
std::vector<std::string> split_shell_words(std::string_view option, const std::string& text);

}  // namespace hvd::launcher
