#pragma once

#include <string>

namespace hvd::launcher {

// Whether a host name means this machine. It may query DNS. An unknown name, such as an ssh alias,
// does not.
bool is_this_machine(const std::string& host);

}  // namespace hvd::launcher
