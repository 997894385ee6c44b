// Each launcher listens on an abstract Unix socket. Any user can connect to such a socket or take
// such a name, so each end asks the kernel for the other's user id.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/descriptor.h"

namespace hvd::launcher {

// The request is one frame, which is empty or holds this text.
inline constexpr std::string_view kAskForStacks = "stacks";

Descriptor listen_for_status_requests();
// The socket names of this user's launchers, which other users could forge.
std::vector<std::string> list_status_sockets();
// The process at the other end, if it is this user's. 0 if that is in another PID namespace.
std::optional<int> own_process_at(const Descriptor& socket);

}  // namespace hvd::launcher
