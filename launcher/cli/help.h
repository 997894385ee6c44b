// The text of --help.
#pragma once

#include <string>

namespace hvd::launcher {

std::string help_text();

}  // namespace hvd::launcher
