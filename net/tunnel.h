// Carries a local socket's bytes through an encrypted connection, for a program that has no TLS.
#pragma once

#include <functional>

#include "common/descriptor.h"
#include "net/tls.h"

namespace asio {
class io_context;
}

namespace hvd {

// Copies in both directions, each no faster than its reader. When either socket has ended and its
// last bytes are passed on, this closes both and calls `on_end`. The loop owns the tunnel, and its
// thread must block or ignore SIGPIPE.
void start_tunnel(asio::io_context& loop, EncryptedSocket remote, Descriptor local,
                  std::function<void()> on_end);

}  // namespace hvd
