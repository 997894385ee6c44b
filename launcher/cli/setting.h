// One use of an option, on the command line or in a file.
#pragma once

#include <string>

#include "launcher/cli/option_table.h"

namespace hvd::launcher {

struct Setting {
  const OptionSpec* option = nullptr;
  std::string text;    // The value, not yet checked.
  std::string origin;  // What errors call it: "-np", or "job.yaml:3: params.cache_capacity".
};

// Checks the value, and stores or exports it.
void apply_setting(const Setting& setting, Options& options);

}  // namespace hvd::launcher
