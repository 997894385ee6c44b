// Asks the kernel which user or process is at the other end of a local connection.
#pragma once

#include <sys/types.h>

#include <optional>

#include "common/descriptor.h"

namespace hvd {

// For TCP over IPv4. Nothing if the peer has gone, or if the kernel was built without sock_diag.
std::optional<uid_t> peer_user(const Descriptor& socket);

// For a Unix socket: the process at the other end, if it is this user's. 0 if that is in another
// PID namespace.
std::optional<int> own_process_at(const Descriptor& socket);

}  // namespace hvd
