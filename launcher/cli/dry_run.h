// --dry-run: describes what a launch would do.
#pragma once

#include <string>

#include "launcher/job/launch_plan.h"

namespace hvd::launcher {

// Variables are listed without their values, since people paste this into bug reports.
std::string describe_plan(const LaunchPlan& plan);

}  // namespace hvd::launcher
