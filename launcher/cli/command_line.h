// Turns the command line, and the files and allocation that it refers to, into options.
#pragma once

#include <span>
#include <string>

#include "common/environment.h"
#include "launcher/plan/options.h"
#include "launcher/system/process.h"
#include "launcher/system/text.h"

namespace hvd::launcher {

// `arguments` excludes the program's name. Throws an Error of kind kInvalidArgument.
Options parse_command_line(std::span<const std::string> arguments,
                           const Environment& environment = {}, const FileReader& read = read_file,
                           const CommandRunner& run = run_command);

}  // namespace hvd::launcher
