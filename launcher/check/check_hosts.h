// --check-hosts: takes every host through the steps of a launch without starting a rank, and prints
// a table.
#pragma once

#include <vector>

#include "launcher/check/host_table.h"
#include "launcher/job/launch_plan.h"

namespace hvd::launcher {

// Returns a finding for each host of the plan. One host's failure does not stop the others.
std::vector<HostFinding> check_hosts(const LaunchPlan& plan);

}  // namespace hvd::launcher
