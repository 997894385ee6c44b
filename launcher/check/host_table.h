// What --check-hosts found on one host.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/agent/protocol.h"
#include "launcher/remote/start_failure.h"

namespace hvd::launcher {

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

}  // namespace hvd::launcher
