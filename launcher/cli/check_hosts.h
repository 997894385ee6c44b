// --check-hosts: takes every host through the steps of a launch without starting a rank, and prints
// a table.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/agent/protocol.h"
#include "launcher/job/launch_plan.h"
#include "launcher/remote/start_failure.h"

namespace hvd::launcher {

// What --check-hosts found on one host.

struct HostFinding {
  Route route;
  std::optional<StartFailure> start_failure;
  std::optional<report::Inspected> inspected;
  std::optional<report::Measured> measured;
  std::string next_host;  // At the far end of the link that was measured.

  // Each problem with its remedy. Empty if a job could use the host.
  std::vector<std::string> problems() const;
};

// A row for each host, and then the problems.
std::string format_host_table(const std::vector<HostFinding>& findings);

// Returns a finding for each host of the plan. One host's failure does not stop the others.
std::vector<HostFinding> check_hosts(const LaunchPlan& plan);

}  // namespace hvd::launcher
