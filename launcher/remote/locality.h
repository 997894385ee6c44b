// Tells whether a host name means this machine.
#pragma once

#include <string>

namespace hvd::launcher {

// May ask the name service. A name that it does not know, such as an ssh alias, is elsewhere.
bool is_this_machine(const std::string& host);

}  // namespace hvd::launcher
