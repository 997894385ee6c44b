// --check-build: finds the installed frameworks and libraries, and reports on them.
#pragma once

#include <string>

#include "launcher/cli/installation.h"

namespace hvd::launcher {

// Scripts parse this text, so it keeps Horovod's layout, including the trailing blanks.
std::string build_report(const Installation& installation);

// Versions, paths, and the reason for each empty box. With --verbose, it goes before the report.
std::string build_details(const Installation& installation);

}  // namespace hvd::launcher
