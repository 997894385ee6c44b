// Reads what a discovery script prints.
#pragma once

#include <string_view>
#include <vector>

#include "launcher/plan/hosts.h"

namespace hvd::launcher {

// One HOST or HOST:SLOTS a line. A host that is repeated counts once, with its largest number of
// slots. It throws if any line is neither, since the rest may then be incomplete.
std::vector<Host> parse_discovered_hosts(std::string_view output, int default_slots);

}  // namespace hvd::launcher
