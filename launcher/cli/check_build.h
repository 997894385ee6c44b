// The report of --check-build.
#pragma once

#include <string>

#include "launcher/cli/installation.h"

namespace hvd::launcher {

// Scripts search this text, so its layout is Horovod's, down to the blanks at the end.
std::string build_report(const Installation& installation);

// Versions, paths, and the reason for each empty box. With --verbose, it goes before the report.
std::string build_details(const Installation& installation);

}  // namespace hvd::launcher
