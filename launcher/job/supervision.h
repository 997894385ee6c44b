// Turns a plan into the supervisor for it.
#pragma once

#include "launcher/job/launch_plan.h"
#include "launcher/supervisor/supervisor.h"

namespace hvd::launcher {

// Throws if a variable is wrong.
Supervisor supervisor_for(const LaunchPlan& plan);

}  // namespace hvd::launcher
