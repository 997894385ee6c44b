// Turns the command line into options.
#pragma once

#include <span>
#include <string>

#include "launcher/plan/options.h"

namespace hvd::launcher {

// `arguments` excludes the program's name. Throws an Error of kind kInvalidArgument.
Options parse_command_line(std::span<const std::string> arguments);

}  // namespace hvd::launcher
