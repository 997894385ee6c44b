// The text of --help.
#pragma once

#include <string>

#include "launcher/cli/option_table.h"

namespace hvd::launcher {

std::string help_text();
// The help text of one option.
std::string description_of(const OptionSpec& option);

}  // namespace hvd::launcher
