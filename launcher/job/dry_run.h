// What --dry-run prints.
#pragma once

#include <string>

#include "launcher/job/launch_plan.h"

namespace hvd::launcher {

// It names variables, but shows no value: people paste this into bug reports.
std::string describe_plan(const LaunchPlan& plan);

}  // namespace hvd::launcher
