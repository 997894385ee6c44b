// How `horovodrun --status` finds the launchers of its user.
//
// Each listens on an abstract Unix socket, which vanishes with it. Anybody may connect to such a
// socket or take such a name, so each end asks the kernel who the other is.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/descriptor.h"

namespace hvd::launcher {

// The request is one frame, which holds this or else nothing.
inline constexpr std::string_view kAskForStacks = "stacks";

Descriptor listen_for_status_requests();
// Of this user's launchers, and of any who pose as one.
std::vector<std::string> list_status_sockets();
// The process at the other end, if it is this user's. 0 if that is in another PID namespace.
std::optional<int> own_process_at(const Descriptor& socket);

}  // namespace hvd::launcher
