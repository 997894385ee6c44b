// Creates the supervisor for a plan.
#pragma once

#include "launcher/job/launch_plan.h"
#include "launcher/supervisor/supervisor.h"

namespace hvd::launcher {

// Throws if an environment variable is invalid.
Supervisor supervisor_for(const LaunchPlan& plan);

}  // namespace hvd::launcher
