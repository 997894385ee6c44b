// Reads the options of the command line with CLI11.
#pragma once

#include <string>
#include <vector>

#include "launcher/cli/setting.h"

namespace hvd::launcher {

// `words` are full names and their values. Throws if two of the options exclude each other.
std::vector<Setting> read_flags(const std::vector<std::string>& words);

}  // namespace hvd::launcher
