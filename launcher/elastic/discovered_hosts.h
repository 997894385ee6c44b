// Parses the output of a host discovery script.
#pragma once

#include <string_view>
#include <vector>

#include "launcher/plan/hosts.h"

namespace hvd::launcher {

// Each line is HOST or HOST:SLOTS. A repeated host counts once, with its largest number of slots.
// Throws if any line is malformed, since the list may then be incomplete.
std::vector<Host> parse_discovered_hosts(std::string_view output, int default_slots);

}  // namespace hvd::launcher
