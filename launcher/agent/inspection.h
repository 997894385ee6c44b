// The agent's part of --check-hosts: finds out what a job would meet on this host, without running
// it.
#pragma once

#include <functional>

#include "launcher/agent/protocol.h"

namespace hvd::launcher {

report::Inspected inspect_program(const Program& program);

// Blocks while all hosts choose their addresses, as ranks would, and each measures its link to the
// next. `check` throws to end a wait.
report::Measured measure_network(const order::Inspect& order, const std::function<void()>& check);

}  // namespace hvd::launcher
