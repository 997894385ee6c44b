// --check-hosts: takes every host through the steps that a job would, but starts no rank.
#pragma once

#include <vector>

#include "launcher/check/host_table.h"
#include "launcher/job/launch_plan.h"

namespace hvd::launcher {

// One finding for each host of the plan. A host that fails stops no other.
std::vector<HostFinding> check_hosts(const LaunchPlan& plan);

}  // namespace hvd::launcher
