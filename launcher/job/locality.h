// Tells whether a host name means this machine.
#pragma once

#include <string>

namespace hvd::launcher {

// May ask the name service. Throws if the name is unknown.
bool is_this_machine(const std::string& host);

}  // namespace hvd::launcher
