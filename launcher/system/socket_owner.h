// Asks the kernel which user or process is at the other end of a local connection.
#pragma once

#include <sys/types.h>

#include <optional>

#include "common/descriptor.h"

namespace hvd::launcher {

// For TCP over IPv4. Nothing if the peer has gone, or if the kernel was built without sock_diag.
std::optional<uid_t> peer_user(const Descriptor& socket);

}  // namespace hvd::launcher
